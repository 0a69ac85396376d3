#include "supervisor/cleanup/dead_runs.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>
#include <thread>

#include "base/files.h"
#include "host/ipc/claims.h"
#include "host/ipc/unrecorded.h"
#include "host/process/left_running.h"
#include "host/process/process_tag.h"
#include "signals/tree.h"
#include "supervisor/cleanup/nesting.h"
#include "supervisor/cleanup/survivors.h"

namespace rankrun {
namespace {

// A launcher writes its record within moments of making the folder.
constexpr Duration kRecordIsOverdueAfter = 1min;
// By then a run's container is surely gone, and its record would otherwise stay for ever.
constexpr Duration kForeignRecordExpiresAfter = 30 * 24h;

// It takes up to 0.1 s to check.
constexpr Bytes kLargestJournalInHurry = 1 * kMiB;

// Leaves a file in the folder, so that each reason holds up and is told to only one launch.
bool IsFirstToPutOff(const std::string& folder) {
  return static_cast<bool>(Open(folder + "/put_off", O_WRONLY | O_CREAT | O_EXCL, 0600));
}

std::vector<Process> TopsOf(std::vector<Process> processes) {
  std::set<pid_t> pids;
  for (const Process& process : processes) pids.insert(process.id.pid);
  std::erase_if(processes, [&](const Process& process) { return pids.contains(process.parent); });
  return processes;
}

void EndProcesses(const std::string& journal, const RunRecord& record, const FinishRules& rules,
                  Cleanup& cleanup) {
  const uint64_t tag = record.tag;
  const bool dry_run = rules.dry_run;
  const LeftRunning left_running{record.leave_running, tag};
  std::set<ProcessId> ended;
  const Instant give_up_at = Clock::now() + rules.patience;
  // A process that forks and exits all the time can slip through one scan of /proc.
  for (int empty_scans = 0; empty_scans < 2;) {
    std::vector<Process> found = TaggedProcesses(tag);
    if (left_running.is_on()) found = WithDescendants(TopsOf(std::move(found)), left_running);
    std::erase_if(found, [](const Process& process) { return process.dead(); });
    empty_scans = found.empty() ? empty_scans + 1 : 0;
    if (found.empty()) continue;
    if (!ended.empty() && Clock::now() >= give_up_at) {
      for (const Process& process : found) cleanup.survivors.push_back(DescribeSurvivor(process));
      break;
    }
    if (!dry_run) found = Freeze([&] { return TopsOf(TaggedProcesses(tag)); }, left_running);
    for (const Process& process : found) {
      if (ended.insert(process.id).second) cleanup.lingering.push_back(DescribeProcess(process));
    }
    if (dry_run) break;
    ClaimObjectsOf(WithoutJournal(found), journal, 0);
    SignalEach(found, SIGKILL);
    std::this_thread::sleep_for(2ms);
  }
  cleanup.processes = std::ssize(ended);
}

Duration AgeOfFolder(const std::string& folder) {
  const auto changed = static_cast<double>(StatFile(folder).value_or(FileFacts()).changed);
  return FromSeconds(UnixTime() - changed / 1e9);
}

// Locks do not reach across hosts, so only this one's runs can be known to be dead.
void Examine(FoundRun& run, const RunScope& here, const FinishRules& rules) {
  const Result<RunRecord> record = ReadRunRecord(run.folder);
  if (record) run.record = *record;
  const RunScope& there = run.record.scope;
  const bool same_boot = there.boot_id == here.boot_id;
  const bool rebooted =
      !same_boot && there.host == here.host && there.machine_id == here.machine_id;
  const bool never_began =
      !record && record.error().number == ENOENT && AgeOfFolder(run.folder) > kRecordIsOverdueAfter;
  if (!never_began && (!record || (!same_boot && !rebooted))) {
    run.reason = record ? "it is another host's" : record.error().message;
    return;
  }
  const std::optional<RunFolder> folder = RunFolder::Claim(run.folder);
  if (!folder) {
    run.state = FoundRun::State::kAlive;
  } else if (same_boot && there.container == here.container) {
    if (HasProcessTag(getpid(), run.record.tag)) {
      run.reason = "this process is part of it";
      return;
    }
    run.state = FoundRun::State::kDead;
    run.cleanup = FinishRun(*folder, run.record, rules);
  } else if (!same_boot || AgeOfFolder(run.folder) > kForeignRecordExpiresAfter) {
    // Its pids, ids and inode numbers may all be someone else's by now.
    run.state = FoundRun::State::kDead;
    if (!rules.dry_run) folder->Remove();
  } else {
    run.reason = "it is another container's";
  }
}

}  // namespace

SweepResult SweepRun(Journal& journal, double began, FinishRules rules) {
  const NestedRuns nested = ReadNestedRuns(ParentOf(journal.path()));
  SweepResult result;
  for (const std::string& folder : nested.folders) {
    FoundRun run{.folder = folder};
    Examine(run, CurrentScope(), rules);
    result.Add(run.cleanup.ipc);
  }
  std::ranges::copy(nested.keep_patterns, std::back_inserter(rules.keep_patterns));
  journal.CatchUp();
  result.Add(Sweep(journal.objects(), rules.keep_patterns, rules.dry_run, journal.set_users()));
  if (auto unrecorded = DescribeUnrecorded(journal, began, rules.keep_patterns))
    result.left.push_back(std::move(*unrecorded));
  return result;
}

Cleanup FinishRun(const RunFolder& folder, const RunRecord& record, FinishRules rules) {
  Cleanup cleanup;
  const std::string journal_path = JournalPath(folder.path());
  if (rules.hurries && Exists(folder.path() + "/put_off")) rules.patience = {};
  EndProcesses(journal_path, record, rules, cleanup);
  if (record.cgroups && !rules.dry_run) record.cgroups->Dismantle();
  struct stat file {};
  if (rules.hurries && lstat(journal_path.c_str(), &file) == 0 &&
      file.st_size > kLargestJournalInHurry) {
    if (IsFirstToPutOff(folder.path())) {
      cleanup.ipc.left.push_back(fmt::format(
          "its shared memory, as its journal of {} would delay this launch; run rankrun clean",
          FormatSize(file.st_size)));
    }
    return cleanup;
  }
  Journal journal(journal_path);
  std::ranges::copy(record.keep_patterns, std::back_inserter(rules.keep_patterns));
  cleanup.ipc = SweepRun(journal, record.started, rules);
  if (rules.dry_run) return cleanup;
  if (cleanup.survivors.empty()) {
    folder.Remove();
  } else {
    IsFirstToPutOff(folder.path());
  }
  return cleanup;
}

std::vector<FoundRun> FinishDeadRuns(const Environment& environment, const FinishRules& rules) {
  std::vector<FoundRun> runs;
  std::optional<RunScope> here;
  for (const std::string& parent : StateFolderCandidates(environment, geteuid())) {
    if (!IsPrivateFolder(parent)) continue;
    for (const std::string& name : ListFolder(parent)) {
      FoundRun run{.folder = fmt::format("{}/{}", parent, name)};
      if (!FitsPattern(name.c_str(), kRunFolderPattern) || !IsPrivateFolder(run.folder)) continue;
      if (!here) here = CurrentScope();
      Examine(run, *here, rules);
      runs.push_back(std::move(run));
    }
  }
  return runs;
}

}  // namespace rankrun
