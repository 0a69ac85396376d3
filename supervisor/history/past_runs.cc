#include "supervisor/history/past_runs.h"

#include <algorithm>
#include <functional>

#include "base/files.h"
#include "base/json_fields.h"
#include "base/text.h"
#include "host/net/net.h"
#include "host/process/process.h"
#include "supervisor/history/history.h"

namespace rankrun {

namespace {

// A running launcher writes every 10 s, and a file server may show that a minute late.
constexpr double kSilentAfterSeconds = 120;

PastLauncher::State StateOf(const PastLauncher& launcher) {
  using enum PastLauncher::State;
  if (!launcher.ending.is_null()) return kEnded;
  const Json& header = launcher.header;
  if (header["pid_scope"] != Json(PidScope()))
    return UnixTime() - launcher.last_heard < kSilentAfterSeconds ? kRunning : kSilent;
  if (IsAlive({Decoded<int>(header["pid"]),
               static_cast<uint64_t>(Decoded<int64_t>(header["pid_started"]))}))
    return kRunning;
  return Exists(launcher.entry.path + "/" + kGapFile) ? kSilent : kKilled;
}

PastLauncher LoadLauncher(const HistoryEntry& entry) {
  const std::string path = entry.path + "/" + kEventsFile;
  std::string events = ReadFile(path, 32 * kKiB).value_or("");
  if (!Contains(events, "\n")) events = ReadFile(path, 16 * kLongestCommand).value_or("");
  PastLauncher launcher{
      entry, Json::Parse(events.substr(0, events.find('\n'))).value_or({}),
      Json::Parse(ReadFile(entry.path + "/" + kEndingFile).value_or("")).value_or({})};
  for (const std::string_view line : Split(events, '\n')) {
    if (Contains(line, R"("gpus":)")) Decode(Json::Parse(line).value_or({})["gpus"], launcher.gpus);
  }
  Decode(launcher.ending["gpus"], launcher.gpus);
  launcher.last_heard = std::max(launcher.ending["time"].number().value_or(LastWritten(entry)),
                                 static_cast<double>(entry.started) / 1000);
  launcher.state = StateOf(launcher);
  if (launcher.state == PastLauncher::State::kRunning) launcher.last_heard = UnixTime();
  return launcher;
}

}  // namespace

bool PastRun::IsNamed(const std::string& name) const {
  return std::ranges::any_of(launchers, [&](const PastLauncher& one) {
    return one.entry.id == name || one.header["run_id"] == Json(name) ||
           one.header["pid"].Compact() == name;
  });
}

std::optional<std::string> DescribeNewerRun(const PastRun& last) {
  for (const PastRun& run : LoadPastRuns().value_or({})) {
    if (run.is_running() && run.started > last.started)
      return fmt::format("a newer job is still running: {}  {:.200}", run.id,
                         Printable(Decoded<std::string>(run.main().header["command"])));
  }
  return std::nullopt;
}

std::vector<std::string> PastRun::Folders() const {
  std::vector<std::string> folders;
  folders.reserve(launchers.size());
  for (const PastLauncher& launcher : launchers) folders.push_back(launcher.entry.path);
  return folders;
}

Result<std::vector<PastRun>> LoadPastRuns() {
  RANKRUN_ASSIGN(const std::string folder, HistoryFolder(CurrentEnvironment()));
  std::vector<HistoryEntry> entries = ListHistory(folder);
  std::ranges::reverse(entries);
  std::vector<PastRun> runs;
  for (const HistoryEntry& entry : entries) {
    const PastLauncher launcher = LoadLauncher(entry);
    if (launcher.header.is_null()) continue;
    const double started = static_cast<double>(entry.started) / 1000;
    auto run = std::ranges::find_if(runs, [&](const PastRun& one) {
      return one.main().entry.key == entry.key && one.last_heard > started;
    });
    if (run == runs.end()) run = runs.insert(run, {{}, entry.id, started});
    run->launchers.push_back(launcher);
    run->last_heard = std::max(run->last_heard, launcher.last_heard);
  }
  for (PastRun& run : runs) {
    std::ranges::stable_sort(run.launchers, std::greater(), [](const PastLauncher& one) {
      return std::tuple(one.state == PastLauncher::State::kRunning,
                        one.state == PastLauncher::State::kEnded, one.last_heard);
    });
  }
  std::ranges::stable_sort(runs, std::greater(), &PastRun::last_heard);
  return runs;
}

std::optional<PastLauncher> FindOtherJobSavingIn(const std::string& folder,
                                                 const std::string& own) {
  for (const HistoryEntry& entry : ListHistory(HistoryFolder(CurrentEnvironment()).value_or(""))) {
    if (Contains(own, "-" + entry.key + "-") || Exists(entry.path + "/" + kEndingFile)) continue;
    PastLauncher launcher = LoadLauncher(entry);
    if (launcher.state == PastLauncher::State::kRunning &&
        launcher.header["checkpoint_dir"] == Json(folder))
      return launcher;
  }
  return std::nullopt;
}

Result<PastRun> FindPastRun(const std::string& wanted) {
  RANKRUN_ASSIGN(const std::vector<PastRun> runs, LoadPastRuns());
  if (runs.empty())
    return Fail("no run has been kept yet; see rankrun doctor if one should have been");
  const auto text = [](const PastRun& run, const char* key) {
    return Decoded<std::string>(run.main().header[key]);
  };
  const std::function<bool(const PastRun&)> tests[] = {
      [&](const PastRun& run) { return wanted == "last" && !run.is_running(); },
      [&](const PastRun& run) { return wanted == "last" || run.IsNamed(wanted); },
      [&](const PastRun& run) {
        return run.id.starts_with(wanted) || text(run, "run_id").starts_with(wanted);
      },
      [&](const PastRun& run) { return Contains(text(run, "command"), wanted); }};
  for (const auto& fits : tests) {
    if (const auto run = std::ranges::find_if(runs, fits); run != runs.end()) return *run;
  }
  return Fail("no past run has {} as its id, pid or run id, or in its command; see rankrun history",
              Quoted(wanted));
}

}  // namespace rankrun
