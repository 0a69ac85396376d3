#include "supervisor/report/report_json.h"

#include <unistd.h>

#include <csignal>

#include "base/exit_codes.h"
#include "base/files.h"
#include "base/text.h"
#include "host/net/net.h"
#include "signals/names.h"

#include "supervisor/report/closing_block.h"

namespace rankrun {
namespace {

constexpr int kReportVersion = 1;

Json TextOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json PidOrNull(pid_t pid) { return pid == 0 ? Json() : Json(pid); }

Json RankJson(const RankHistory& history) {
  const int signal = history.end ? history.end->status.signal : 0;
  return Json::Object{
      {"rank", history.id.rank},
      {"local_rank", history.id.local_rank},
      {"host", history.id.host},
      {"pid", PidOrNull(history.id.pid)},
      {"exit_code", history.end ? Json(history.end->status.shell_code()) : Json()},
      {"signal", signal != 0 ? Json(SignalName(signal)) : Json()},
      {"stopped_by_rankrun", history.first_signalled_at.has_value() &&
                                 (!history.end || history.end->at > *history.first_signalled_at)}};
}

Json SavesJson(const SaveNews& news) {
  Json::Array torn;
  for (const std::string& name : news.saves.torn) torn.emplace_back(news.PathOf(name));
  return Json::Object{
      {"count", news.saves.count},
      {"last", news.age ? Json(news.PathOf(news.saves.name)) : Json()},
      {"seconds_ago", news.age ? Json(ToSeconds(*news.age)) : Json()},
      {"torn", std::move(torn)},
      {"unsure", news.saves.unsure.empty() ? Json() : Json(news.PathOf(news.saves.unsure))},
      {"last_is_damaged", news.saves.has_overwritten}};
}

}  // namespace

Json CauseJson(const std::optional<Account>& cause) {
  if (!cause) return {};
  Json::Array details;
  for (const Detail& detail : cause->details) {
    details.emplace_back(Json::Object{{"label", detail.label}, {"text", detail.text}});
  }
  const std::optional<RankId>& rank = cause->rank;
  std::string message = Headline(*cause);
  if (const std::string error = ErrorLineOf(*cause); !error.empty()) message += ": " + error;
  return Json::Object{
      {"kind", std::string(NameOf(cause->kind))},
      {"class", std::string(NameOf(cause->failure_class))},
      {"known_as", TextOrNull(cause->known_as)},
      {"rank", rank ? Json(rank->rank) : Json()},
      {"local_rank", rank && rank->local_rank >= 0 ? Json(rank->local_rank) : Json()},
      {"host", cause->host},
      {"pid", PidOrNull(rank ? rank->pid : 0)},
      {"exit_code", cause->exit_code},
      {"message", message},
      {"details", std::move(details)},
      {"traceback", TextOrNull(cause->traceback)}};
}

Json MakeReport(const Outcome& outcome) {
  Json::Array history;
  for (const AttemptRecord& attempt : outcome.history) {
    history.emplace_back(Json::Object{{"attempt", attempt.number},
                                      {"started", attempt.started},
                                      {"seconds", ToSeconds(attempt.lasted)},
                                      {"nodes", attempt.nodes},
                                      {"world_size", attempt.world_size},
                                      {"recycled", attempt.recycled},
                                      {"reformed", attempt.reformed},
                                      {"cause", CauseJson(attempt.cause)},
                                      {"action", TextOrNull(attempt.action)}});
  }
  Json::Array ranks;
  std::ranges::transform(outcome.ranks, std::back_inserter(ranks), RankJson);
  Json::Array excluded;
  for (const BadNode& node : outcome.counters.lessons.exclusions)
    excluded.emplace_back(Json::Object{{"host", node.host}, {"why", node.why}});
  Json::Array collectives;
  for (const auto& [rank, total, lately, delay_share, delay] : outcome.paces) {
    collectives.emplace_back(Json::Object{{"rank", rank},
                                          {"count", total.collectives},
                                          {"per_second", total.CollectivesPerSecond()},
                                          {"wait_seconds", ToSeconds(total.waited)},
                                          {"delay_seconds", ToSeconds(delay)}});
  }
  return Json::Object{
      {"version", kReportVersion},
      {"exit_code", outcome.exit_code},
      {"root_cause", CauseJson(outcome.cause)},
      {"first_failure", CauseJson(outcome.first_failure)},
      {"error", TextOrNull(outcome.error)},
      {"run_id", TextOrNull(outcome.run_id)},
      {"attempts", outcome.counters.attempts},
      {"restarts", outcome.counters.restarts},
      {"recycles", outcome.counters.recycles},
      {"reforms", outcome.counters.reforms},
      {"loader_renewals", outcome.loader_renewals},
      {"saves", outcome.saves ? SavesJson(*outcome.saves) : Json()},
      {"time", TimeJson(outcome.time)},
      {"pace", Encode(FiguresOf(outcome.pace))},
      {"excluded", std::move(excluded)},
      {"node_rank", outcome.placement ? Json(outcome.placement->node_rank) : Json()},
      {"history", std::move(history)},
      {"ranks", std::move(ranks)},
      {"collectives", std::move(collectives)},
      {"cleanup", CleanupJson(outcome.cleanup)}};
}

Json TimeJson(const std::optional<TimeUse>& use) {
  if (!use) return {};
  return Json::Object{
      {"training_seconds", Encode(use->training)}, {"starting_seconds", Encode(use->starting)},
      {"hung_seconds", Encode(use->hung)},         {"redone_seconds", Encode(use->redone)},
      {"waiting_seconds", Encode(use->waiting)},   {"saw_steps", use->has_steps}};
}

Json CleanupJson(const Cleanup& cleanup) {
  return Json::Object{
      {"processes", cleanup.processes},
      {"semaphores", cleanup.ipc.semaphores},
      {"segments", cleanup.ipc.segments},
      {"shared_memory_bytes", cleanup.ipc.bytes},
      {"temp_folders", cleanup.ipc.folders},
      {"removed", cleanup.ipc.removed},
      {"left", cleanup.ipc.left},
      {"stragglers", cleanup.lingering},  // no slow ranks: helpers that had to be ended
      {"survivors", cleanup.survivors}};
}

Status CheckReportPath(const std::string& path) {
  if (IsFolder(path) || path.ends_with('/')) {
    return Fail("{} is a folder; name a file in it", Quoted(path));
  }
  const std::string folder = ParentOf(path);
  const bool is_stream = (path.starts_with("/dev/") || path.starts_with("/proc/")) && Exists(path);
  if (is_stream || (IsFolder(folder) && access(folder.c_str(), W_OK | X_OK) == 0)) return kOk;
  return Fail(
      "the folder {} {}", Quoted(folder),
      IsFolder(folder) ? "is not writable; choose another" : "does not exist; create it first");
}

void WriteReportOfError(const std::string& path, int exit_code, const std::string& error) {
  const Outcome outcome{.exit_code = exit_code, .error = error};
  (void)WriteFileAtomically(path, MakeReport(outcome).Pretty());
}

void WriteReportOfKilledLauncher(const std::string& path, const Cleanup& cleanup) {
  const Account cause{.kind = CauseKind::kInterrupted,
                      .exit_code = ExitCodeForSignal(SIGKILL),
                      .host = HostName(),
                      .what = "was ended because its launcher was killed"};
  const Outcome outcome{.exit_code = cause.exit_code, .cause = cause, .cleanup = cleanup};
  (void)WriteFileAtomically(path, MakeReport(outcome).Pretty());
}

}  // namespace rankrun
