#include "supervisor/ranks/attempt_cleaner.h"

#include <algorithm>

#include "supervisor/cleanup/survivors.h"

namespace rankrun {

namespace {

// For the driver to list none of the job's pids. A restart must not begin on GPUs that are held.
constexpr Duration kLongestGpuRelease = 10s;

}  // namespace

void AttemptCleaner::CleanUp(const Attempt& attempt, Then then) {
  then_ = std::move(then);
  EndedProcesses ended = parts_.keepers.TakeEnded();
  cleanup_ = {.processes = ended.count};
  if (attempt.ended_lingering()) cleanup_.lingering = std::move(ended.names);
  for (int rank = 0; rank < std::ssize(attempt.ranks()); ++rank) {
    for (const Process& process : parts_.keepers.ProcessesOf(rank))
      cleanup_.survivors.push_back(
          fmt::format("rank {}: {}", attempt.ranks()[rank].id.rank, DescribeSurvivor(process)));
  }
  has_survivors_ = !std::ranges::all_of(attempt.ranks(), &RankHistory::tree_empty);
  parts_.logs.EndAttempt();
  parts_.resources.Sweep([this](SweepResult swept) {
    cleanup_.ipc = std::move(swept);
    AwaitGpuRelease();
  });
}

void AttemptCleaner::AwaitGpuRelease() {
  const Duration patience =
      std::min(parts_.kill_timeout, parts_.told_to_stop_at() ? kOutputGrace : kLongestGpuRelease);
  parts_.gpus.AwaitRelease(patience, parts_.expects_restart(), [this](const ReleaseState& state) {
    for (const HeldGpuMemory& held : state.held) cleanup_.survivors.push_back(Describe(held));
    if (state.held.empty() && !state.keeps_waiting && !state.unattributed.by_gpu.empty())
      parts_.console.PrintMessage(Describe(state.unattributed));
    AwaitOutput();
  });
}

void AttemptCleaner::AwaitOutput() {
  if (parts_.told_to_stop_at()) parts_.console.Hurry(kOutputGrace);
  awaiter_.Await(
      [this, began = Clock::now()] {
        const std::optional<Instant> told_at = parts_.told_to_stop_at();
        return parts_.logs.flushed() ||
               (told_at && Clock::now() > std::max(began, *told_at) + 2 * kOutputGrace);
      },
      [this] { Finish(); });
}

void AttemptCleaner::Finish() {
  if (has_survivors_) parts_.resources.KeepRecord();
  const char* obstacle = has_survivors_               ? "processes of this attempt are still alive"
                         : cleanup_.survivors.empty() ? ""
                                                      : "its GPU memory was not released";
  std::exchange(then_, {})(std::move(cleanup_), obstacle);
}

}  // namespace rankrun
