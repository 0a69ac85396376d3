#include "supervisor/status/metrics.h"

#include "base/text.h"
#include "supervisor/status/figures.h"

namespace rankrun {
namespace {

std::string Label(std::string_view text) {
  return '"' +
         ReplaceAll(ReplaceAll(ReplaceAll(ToValidUtf8(text), "\\", "\\\\"), "\"", "\\\""), "\n",
                    "\\n") +
         '"';
}

std::string Heading(const std::string& name, std::string_view help) {
  return fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help,
                     name.ends_with("_total") ? "counter" : "gauge");
}

}  // namespace

std::string FormatMetrics(const JobStatus& job) {
  std::string text = Heading("rankrun_job_info", "Names the job.") +
                     fmt::format("rankrun_job_info{{run_id={},host={},state={}}} 1\n",
                                 Label(job.run_id), Label(job.host), Label(job.state));
  const auto add = [&](const std::string& name, std::string_view help, double value) {
    text += Heading(name, help) + fmt::format("{} {}\n", name, value);
  };
  add("rankrun_uptime_seconds", "Since this launcher started.", job.uptime_seconds);
  add("rankrun_nodes", "Nodes in the attempt.", job.nodes);
  add("rankrun_attempts_total", "Attempts that the job has started.", job.attempts);
  add("rankrun_restarts_total", "Restarts after a failure.", job.restarts);
  add("rankrun_recycles_total", "Restarts at --recycle-at.", job.recycles);
  add("rankrun_reforms_total", "Restarts after a change of nodes.", job.reforms);
  if (job.saves) add("rankrun_saves_total", "Whole saves under --checkpoint-dir.", *job.saves);
  if (job.seconds_since_save)
    add("rankrun_save_age_seconds", "Since the last of them.", *job.seconds_since_save);
  if (job.pace.steps)
    add("rankrun_steps_total", "Of the optimizer, in all attempts.",
        static_cast<double>(*job.pace.steps));
  if (job.pace.steps_per_second)
    add("rankrun_steps_per_second", "Over the last half minute.", *job.pace.steps_per_second);
  if (job.pace.loader_share)
    add("rankrun_loader_wait_ratio", "The share of that time spent waiting for data.",
        *job.pace.loader_share);
  const auto add_for_ranks = [&](const Figure::Metric& metric, const auto& value_of) {
    const std::string name = std::string("rankrun_rank_") + metric.name;
    text += Heading(name, metric.help);
    for (const Json& rank : job.ranks) {
      if (const std::optional<double> value = value_of(rank))
        text += fmt::format("{}{{rank=\"{}\",local_rank=\"{}\"}} {}\n", name,
                            Decoded<int>(rank["rank"]), Decoded<int>(rank["local_rank"]), *value);
    }
  };
  add_for_ranks({"up", "1 while the rank runs."},
                [](const Json& rank) { return rank["state"] == Json("exited") ? 0 : 1; });
  for (const Figure& figure : AllFigures()) {
    if (figure.metric.name != nullptr)
      add_for_ranks(figure.metric, [&](const Json& rank) { return rank[figure.key].number(); });
  }
  return text;
}

}  // namespace rankrun
