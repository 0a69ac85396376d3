#include "launcher/commands/node/clean_report.h"

#include <fmt/ranges.h>

#include "base/text.h"
#include "supervisor/report/closing_block.h"
#include "supervisor/report/report_json.h"

namespace rankrun {
namespace {

constexpr int kCleanVersion = 1;

const char* NameOf(FoundRun::State state) {
  if (state == FoundRun::State::kUnknowable) return "unknown";
  return state == FoundRun::State::kDead ? "dead" : "alive";
}

std::string DescribeDeadRun(const FoundRun& run, bool dry_run) {
  const std::string summary = Summary(run.cleanup);
  std::string text =
      fmt::format("dead run of {} (launcher pid {})\n  {} {}\n", Quoted(run.record.command),
                  run.record.launcher, dry_run ? "would clean" : "cleaned",
                  summary.empty() ? "only its record" : summary);
  if (dry_run) {
    for (const auto* list : {&run.cleanup.lingering, &run.cleanup.ipc.removed}) {
      for (const std::string& item : *list) text += fmt::format("    {}\n", item);
    }
  }
  for (const std::string& item : run.cleanup.Left()) text += fmt::format("  left {}\n", item);
  return text;
}

}  // namespace

std::string DescribeFindings(const CleanResult& result) {
  std::string text;
  size_t alive = 0;
  size_t unknown = 0;
  for (const FoundRun& run : result.runs) {
    if (run.state == FoundRun::State::kDead) text += DescribeDeadRun(run, result.dry_run);
    alive += run.state == FoundRun::State::kAlive ? 1 : 0;
    unknown += run.state == FoundRun::State::kUnknowable ? 1 : 0;
  }
  if (text.empty()) text = "no dead run\n";
  if (alive > 0) text += fmt::format("left alone: {}\n", Counted(alive, "live run"));
  if (unknown > 0) {
    text += fmt::format("left alone: {} that cannot be judged from here (--json says why)\n",
                        Counted(unknown, "record"));
  }
  if (!result.stray_processes.empty())
    text += "\nGPU holders without a parent, not started by rankrun:\n";
  for (const StrayProcess& stray : result.stray_processes) {
    text += fmt::format("  {:>9}  {:>12} old  {} on /dev/nvidia{}\n",
                        stray.gpu_memory ? FormatSize(*stray.gpu_memory) : "unlisted",
                        FormatDuration(stray.age), stray.description, fmt::join(stray.gpus, ","));
  }
  if (!result.stray_objects.empty())
    text += "\nFiles that nobody has open, not of a run of rankrun's:\n";
  for (const StrayObject& stray : result.stray_objects) {
    text += fmt::format("  {:>9}  {:>12} old  {}\n", FormatSize(stray.size),
                        FormatDuration(stray.age), DescribeObject(stray.object));
  }
  return text;
}

std::string DescribeStrayOutcome(const CleanResult& result) {
  if (!result.strays_removed) {
    return "\nThese were left, as they may be wanted. To remove them: rankrun clean --yes\n";
  }
  std::string text = fmt::format("\ncleaned {}\n", Summary(result.stray_cleanup));
  for (const std::string& item : result.stray_cleanup.Left())
    text += fmt::format("left {}\n", item);
  return text;
}

Json ToJson(const CleanResult& result) {
  Json::Array runs;
  for (const FoundRun& run : result.runs) {
    runs.emplace_back(Json::Object{{"folder", run.folder},
                                   {"state", NameOf(run.state)},
                                   {"reason", run.reason.empty() ? Json() : Json(run.reason)},
                                   {"command", run.record.command},
                                   {"host", run.record.scope.host},
                                   {"launcher", run.record.launcher},
                                   {"started", run.record.started},
                                   {"cleanup", CleanupJson(run.cleanup)}});
  }
  Json::Array processes;
  for (const StrayProcess& stray : result.stray_processes) {
    processes.emplace_back(Json::Object{{"pid", stray.process.id.pid},
                                        {"description", stray.description},
                                        {"gpus", Json::Array(stray.gpus.begin(), stray.gpus.end())},
                                        {"bytes", stray.gpu_memory},
                                        {"age_seconds", ToSeconds(stray.age)}});
  }
  Json::Array objects;
  for (const StrayObject& stray : result.stray_objects) {
    objects.emplace_back(Json::Object{
        {"path", stray.object.path}, {"bytes", stray.size}, {"age_seconds", ToSeconds(stray.age)}});
  }
  return Json::Object{
      {"version", kCleanVersion},
      {"dry_run", result.dry_run},
      {"runs", std::move(runs)},
      {"strays", Json::Object{{"processes", std::move(processes)},
                              {"objects", std::move(objects)},
                              {"cleanup", result.strays_removed ? CleanupJson(result.stray_cleanup)
                                                                : Json()}}}};
}

}  // namespace rankrun
