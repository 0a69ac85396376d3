#include "supervisor/inspect/metrics.h"

#include "base/text.h"

namespace rankrun {
namespace {

using Value = std::optional<double>;

struct RankMetric {
  const char* name;
  const char* help;
  Value (*of)(const RankVitals&);
};

constexpr RankMetric kRankMetrics[] = {
    {"up", "1 while the rank runs.",
     [](const RankVitals& rank) -> Value { return rank.exit_code ? 0 : 1; }},
    {"processes", "Processes in its tree.",
     [](const RankVitals& rank) -> Value { return rank.processes; }},
    {"cpu_seconds_total", "CPU time of its tree in this attempt.",
     [](const RankVitals& rank) -> Value { return rank.cpu_seconds; }},
    {"memory_bytes", "All that counts against --max-rss.",
     [](const RankVitals& rank) -> Value { return rank.ram_bytes; }},
    {"helper_memory_bytes", "The part that its loaders and other helpers hold.",
     [](const RankVitals& rank) -> Value { return rank.helper_bytes; }},
    {"shared_memory_bytes", "The part that is shared memory.",
     [](const RankVitals& rank) -> Value { return rank.shared_bytes; }},
    {"memory_budget_bytes", "Its --max-rss.",
     [](const RankVitals& rank) -> Value { return rank.ram_budget_bytes; }},
    {"gpu_memory_bytes", "Its memory on all GPUs.",
     [](const RankVitals& rank) -> Value { return rank.vram_bytes; }},
    {"gpu_memory_budget_bytes", "Its --max-vram.",
     [](const RankVitals& rank) -> Value { return rank.vram_budget_bytes; }},
    {"time_to_limit_seconds", "Until its memory meets a limit, while it grows.",
     [](const RankVitals& rank) { return rank.seconds_to_limit; }},
    {"output_age_seconds", "Since its last output.",
     [](const RankVitals& rank) -> Value { return rank.seconds_since_output; }},
};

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

std::string FormatMetrics(const JobVitals& job) {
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
  for (const RankMetric& metric : kRankMetrics) {
    const std::string name = std::string("rankrun_rank_") + metric.name;
    text += Heading(name, metric.help);
    for (const RankVitals& rank : job.ranks) {
      if (const Value value = metric.of(rank)) {
        text += fmt::format("{}{{rank=\"{}\",local_rank=\"{}\"}} {}\n", name, rank.rank,
                            rank.local_rank, *value);
      }
    }
  }
  return text;
}

}  // namespace rankrun
