#include "supervisor/monitors/exit_monitor.h"

#include <algorithm>

#include "supervisor/report/failure_diagnosis.h"

namespace rankrun {

void ExitMonitor::BeginAttempt(const Attempt& attempt) {
  attempt_ = &attempt;
  exiting_.clear();
}

// A wrapper script may have started it beside the real one, and not care.
bool ExitMonitor::IsTheRankItself(const ActivityMonitor::Rank& rank,
                                  const PythonProcess& process) const {
  return process.pid == rank.pid || process.group.joins > 0 ||
         std::ranges::none_of(agents_.processes(), [&](const auto& entry) {
           const PythonProcess& other = entry.second;
           return other.slot == process.slot && other.parent == 0 &&
                  other.number != process.number && !other.ended_at;
         });
}

void ExitMonitor::Look() {
  const Instant now = Clock::now();
  const auto is_exiting = [&](const PythonProcess& process) {
    return process.failure && process.failure->is_uncaught && !process.ended_at &&
           now - process.failure->at > 1s;
  };
  if (!attempt_->is_undisturbed() ||
      std::ranges::none_of(agents_.processes(),
                           [&](const auto& entry) { return is_exiting(entry.second); }))
    return;
  for (const ActivityMonitor::Rank& rank : activity_.Ranks()) {
    const auto found = agents_.processes().find(rank.process);
    if (found == agents_.processes().end() || !rank.is_running || !is_exiting(found->second) ||
        !IsTheRankItself(rank, found->second))
      continue;
    const PythonFailure& failure = *found->second.failure;
    const auto [entry, is_new] = exiting_.try_emplace(rank.process, Exiting{{failure.at, grace_}});
    if (is_new) memory_.SampleTransfers();
    const TrafficMeter::Traffic traffic =
        entry->second.traffic.Look(keepers_.ProcessesOf(rank.slot), ListTcpConnections(), 0, 5s);
    rank.tree->activity.NoteTraffic(traffic.moved, traffic.over, now);
    const StuckExit::Verdict verdict = entry->second.detector.Judge(rank.tree->activity, now);
    if (verdict != StuckExit::Verdict::kWait)
      Report(rank, failure, verdict == StuckExit::Verdict::kEnd);
  }
}

void ExitMonitor::Report(const ActivityMonitor::Rank& rank, const PythonFailure& failure,
                         bool ends) {
  activity_.GetStacks([this, number = rank.process, failure,
                       ends](const std::vector<ActivityMonitor::Stack>& stacks) {
    const auto own =
        std::ranges::find(stacks, number, [](const auto& one) { return one.of.process; });
    if (own == stacks.end() || !exiting_.contains(number) || IsInDebugger(own->stack.frames))
      return;
    Cause cause = DescribeStuckExit(own->stack, failure, grace_, ends);
    cause.local_rank = own->of.slot;
    if (own->of.is_inner) cause.inner_local_rank = own->of.local_rank;
    on_event_(ends ? Event(event::Hung{cause, failure.at}) : event::Noticed{cause});
  });
}

}  // namespace rankrun
