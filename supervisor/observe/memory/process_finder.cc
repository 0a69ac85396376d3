#include "supervisor/observe/memory/process_finder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "base/thread.h"
#include "host/ipc/claims.h"

namespace rankrun {

namespace {

constexpr Duration kWalkInterval = 1s;
constexpr Duration kLongestWalkInterval = 10s;
constexpr int kWalkSpacing = 1000;
constexpr pid_t kMostNewPids = 512;
constexpr Duration kCostOfNewPid = 10us;

// It changes when one of the processes ends or starts another program.
std::string ProgramsOf(const RankMeters& meters) {
  std::string programs;
  for (const auto& [rank, meter] : meters) {
    for (const Process& process : meter.Processes())
      programs += process.name + (process.forked_without_exec ? "+" : "/");
  }
  return programs;
}

}  // namespace

ProcessFinder::ProcessFinder(std::shared_ptr<Journal> journal, bool has_journal_library)
    : journal_(std::move(journal)),
      has_journal_library_(has_journal_library),
      last_pid_file_(open("/proc/sys/kernel/ns_last_pid", O_RDONLY | O_CLOEXEC)) {}

void ProcessFinder::BeginAttempt() {
  walk_interval_ = kFirstWalkInterval;
  walk_at_ = {};
}

Instant ProcessFinder::Update(RankMeters& meters) {
  const bool knows_new_processes = AdoptNewProcesses(meters);
  const Instant began = Clock::now();
  may_find_more_ |= !knows_new_processes || walk_interval_ < kWalkInterval;
  if (!may_find_more_ && began >= walk_at_)
    may_find_more_ = began >= walked_at_ + kLongestWalkInterval || ProgramsOf(meters) != programs_;
  if (!may_find_more_) return walked_at_ + kLongestWalkInterval;
  const bool is_due = began >= walk_at_;
  if (knows_new_processes && !is_due) return walk_at_;
  const Duration cpu_before = ThreadCpuTime();
  may_find_more_ = !is_due;
  for (auto& [rank, meter] : meters) {
    meter.Walk();
    if (is_due && journal_ && meter.is_of_keeper()) may_find_more_ |= Claim(rank, meter);
  }
  if (!is_due) return walk_at_;
  programs_ = ProgramsOf(meters);
  walked_at_ = began;
  walk_interval_ = std::min(2 * walk_interval_, kWalkInterval);
  walk_cost_ = ThreadCpuTime() - cpu_before;
  return walk_at_ = began + (walk_interval_ < kWalkInterval
                                 ? walk_interval_
                                 : std::clamp<Duration>(walk_cost_ * kWalkSpacing, kWalkInterval,
                                                        kLongestWalkInterval));
}

// False if they cannot be told, or a walk is cheaper, as on a machine where others fork a lot.
bool ProcessFinder::AdoptNewProcesses(RankMeters& meters) {
  char text[16];
  const ssize_t length = pread(last_pid_file_.get(), text, sizeof text, 0);
  const pid_t last =
      ToNumber<pid_t>(Trim({text, static_cast<size_t>(std::max<ssize_t>(length, 0))})).value_or(0);
  const pid_t first = std::exchange(last_pid_, last);
  if (last == 0 || last < first ||
      last - first > std::clamp<int64_t>(walk_cost_ / kCostOfNewPid, 8, kMostNewPids))
    return false;
  // The one that was last before is looked at again: it may have been only half made.
  for (pid_t pid = std::exchange(saw_new_pids_, last > first) ? first : first + 1; pid <= last;
       ++pid) {
    const std::optional<Process> process = ReadProcess(pid);
    if (!process || process->is_thread) continue;
    for (auto& [rank, meter] : meters) may_find_more_ |= meter.Adopt(*process);
  }
  return true;
}

bool ProcessFinder::Claim(int rank, const RankMeter& meter) {
  std::set<JournalNote> gaps;
  const std::vector<ProcessId> unrecorded =
      WithoutJournal(meter.Processes(), has_journal_library_ ? &gaps : nullptr);
  ClaimObjectsOf(unrecorded, journal_->path(), rank);
  for (const JournalNote gap : gaps) {
    if (noted_gaps_.insert(gap).second) NoteInJournal(journal_->path(), gap);
  }
  return !unrecorded.empty();
}

}  // namespace rankrun
