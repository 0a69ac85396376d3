#include "supervisor/diagnose/progress/progress_diagnoser.h"

namespace rankrun {

namespace {

void WarnOfPause(const NodeSnapshot& node, Step& step) {
  const auto* resumed = node.NewsOf<event::Resumed>();
  if (!node.attempt.trains() || (resumed == nullptr && !node.NewsOf<news::Pausing>())) return;
  Duration timeout = Duration::max();
  for (const Rank& rank : node.ranks()) {
    const TallyLog* log = rank.is_running ? node.TalliesOf(rank) : nullptr;
    for (const GroupCount& count :
         log != nullptr ? log->latest().counts : std::vector<GroupCount>()) {
      if (count.size > 1 && count.timeout > 0s) timeout = std::min(timeout, count.timeout);
    }
  }
  if (timeout == Duration::max() || (resumed != nullptr && resumed->paused < timeout)) return;
  step.findings.emplace_back(
      PauseAndTimeout{timeout, resumed != nullptr ? std::optional(resumed->paused) : std::nullopt});
}

}  // namespace

void ProgressDiagnoser::Next(const NodeSnapshot& node, Instant now, Step& step) {
  if (const auto* failure = node.NewsOf<news::RankFailed>())
    hangs_.NoteFailure(*failure, node, now);
  if (std::optional<event::Trouble> stuck = stuck_exits_.Next(node, now, step)) {
    hangs_.NoteFailure({stuck->cause.traceback, stuck->cause.exit_code}, node, now);
    stuck_exit_ = std::move(stuck);
  }
  // Not in the step that brings the verdict, which must reach the policy first.
  if (stuck_exit_ && !hangs_.AwaitsVerdict(node, now) && !node.NewsOf<event::Trouble>())
    step.findings.emplace_back(*std::exchange(stuck_exit_, std::nullopt));
  groups_.Next(node, now, step);
  hangs_.Next(node, now, step);
  WarnOfPause(node, step);
  paces_.Next(node, now, step);
  last_rank_.Next(node, now, step);
  helpers_.Next(node, now, step);
}

}  // namespace rankrun
