#include "supervisor/monitors/activity_monitor.h"

#include "host/net/net.h"
#include "supervisor/report/stack_format.h"
#include "supervisor/sampling/stack_dumper.h"

namespace rankrun {

void ActivityMonitor::BeginAttempt(const Attempt& attempt, int first_rank) {
  attempt_ = &attempt;
  first_rank_ = first_rank;
  ranks_.assign(attempt.ranks().size(), {{}, ActivityTracker(Clock::now())});
}

void ActivityMonitor::Add(int rank, const SampledRank& sampled, Bytes teed) {
  auto& [latest, activity] = ranks_.at(rank);
  latest = sampled;
  if (awaiting_stacks_.empty()) activity.NoteOutput(sampled.sample.written, teed, Clock::now());
  activity.Add(sampled.sample);
}

void ActivityMonitor::OnResumed() {
  for (Rank& rank : ranks_) rank.activity.NoteResumed(Clock::now());
}

void ActivityMonitor::GetStacks(OnStacks then) {
  using Requests = std::vector<StackRequest>;
  awaiting_stacks_.push_back(std::move(then));
  if (awaiting_stacks_.size() > 1) return;
  Requests requests;
  for (int rank = 0; rank < std::ssize(ranks_) && !attempt_->over(); ++rank) {
    if (attempt_->ranks()[rank].running())
      requests.push_back({rank, resources_.TracebackFile(rank) + ".stack", keepers_.KeeperOf(rank),
                          keepers_.ProcessesOf(rank)});
  }
  background_.Run<Requests>(
      2 * kTimeToDumpStacks, [requests] { return DumpStacks(requests); },
      [this, requests](const std::optional<Requests>& answered) {
        std::vector<Stack> stacks;
        for (const StackRequest& request : answered ? *answered : requests) {
          const int rank = request.local_rank;
          const pid_t pid = request.pid != 0 ? request.pid : attempt_->ranks()[rank].pid;
          stacks.push_back(
              {rank,
               {first_rank_ + rank, HostName(), pid, request.frames, Describe(request.problem)},
               request.problem});
          ranks_.at(rank).activity.DiscountOutput(request.written);
        }
        for (const OnStacks& one : std::exchange(awaiting_stacks_, {})) one(stacks);
      });
}

}  // namespace rankrun
