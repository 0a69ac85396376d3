#include "supervisor/cleanup/dead_runs.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>
#include <thread>

#include "base/files.h"
#include "host/ipc/claims.h"
#include "host/process_tag.h"
#include "signals/tree.h"
#include "supervisor/cleanup/survivors.h"

namespace rankrun {
namespace {

// A launcher writes its record within moments of making the folder.
constexpr Duration kRecordIsOverdueAfter = 1min;
// By then a run's container is surely gone, and its record would otherwise stay for ever.
constexpr Duration kForeignRecordExpiresAfter = 30 * 24h;

std::vector<Process> TopsOf(std::vector<Process> processes) {
  std::set<pid_t> pids;
  for (const Process& process : processes) pids.insert(process.id.pid);
  std::erase_if(processes, [&](const Process& process) { return pids.contains(process.parent); });
  return processes;
}

void EndProcesses(const std::string& journal, uint64_t tag, Duration patience, bool dry_run,
                  Cleanup& cleanup) {
  std::set<ProcessId> ended;
  const Instant give_up_at = Clock::now() + patience;
  // A process that forks and exits all the time can slip through one scan of /proc.
  for (int empty_scans = 0; empty_scans < 2;) {
    std::vector<Process> found = TaggedProcesses(tag);
    empty_scans = found.empty() ? empty_scans + 1 : 0;
    if (found.empty()) continue;
    if (!ended.empty() && Clock::now() >= give_up_at) {
      for (const Process& process : found) cleanup.survivors.push_back(DescribeSurvivor(process));
      break;
    }
    if (!dry_run) found = Freeze([&] { return TopsOf(TaggedProcesses(tag)); });
    for (const Process& process : found) {
      if (ended.insert(process.id).second) cleanup.stragglers.push_back(DescribeProcess(process));
    }
    if (dry_run) break;
    ClaimObjectsOf(WithoutJournal(found), journal, 0);
    SignalEach(found, SIGKILL);
    std::this_thread::sleep_for(2ms);
  }
  cleanup.processes = std::ssize(ended);
}

Duration AgeOfFolder(const std::string& folder) {
  const auto changed = static_cast<double>(LookAt(folder).value_or(FileFacts()).changed);
  return FromSeconds(UnixTime() - changed / 1e9);
}

// Locks do not reach across hosts, so only this one's runs can be known to be dead.
void Examine(FoundRun& run, const RunScope& here, const std::vector<std::string>& keep_patterns,
             Duration patience, bool dry_run) {
  const Result<RunRecord> record = ReadRunRecord(run.folder);
  if (record) run.record = *record;
  run.record.keep_patterns.insert(run.record.keep_patterns.end(), keep_patterns.begin(),
                                  keep_patterns.end());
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
    run.cleanup = FinishRun(*folder, run.record, patience, dry_run);
  } else if (!same_boot || AgeOfFolder(run.folder) > kForeignRecordExpiresAfter) {
    // Its pids, ids and inode numbers may all be someone else's by now.
    run.state = FoundRun::State::kDead;
    if (!dry_run) folder->Remove();
  } else {
    run.reason = "it is another container's";
  }
}

}  // namespace

Cleanup FinishRun(const RunFolder& folder, const RunRecord& record, Duration patience,
                  bool dry_run) {
  Cleanup cleanup;
  Journal journal(JournalPath(folder.path()));
  EndProcesses(journal.path(), record.tag, patience, dry_run, cleanup);
  if (record.cgroups && !dry_run) record.cgroups->Dismantle();
  journal.CatchUp();
  cleanup.ipc = Sweep(journal.objects(), record.keep_patterns, dry_run);
  if (!dry_run && cleanup.survivors.empty()) folder.Remove();
  return cleanup;
}

std::vector<FoundRun> FinishDeadRuns(const Environment& environment,
                                     const std::vector<std::string>& keep_patterns,
                                     Duration patience, bool dry_run) {
  std::vector<FoundRun> runs;
  std::optional<RunScope> here;
  for (const std::string& parent : StateFolderCandidates(environment, geteuid())) {
    if (!IsPrivateFolder(parent)) continue;
    for (const std::string& name : ListFolder(parent)) {
      FoundRun run{.folder = fmt::format("{}/{}", parent, name)};
      if (!FitsPattern(name.c_str(), kRunFolderPattern) || !IsPrivateFolder(run.folder)) continue;
      if (!here) here = CurrentScope();
      Examine(run, *here, keep_patterns, patience, dry_run);
      runs.push_back(std::move(run));
    }
  }
  return runs;
}

}  // namespace rankrun
