#include "supervisor/diagnose/progress/progress_diagnoser.h"

#include "supervisor/diagnose/failure/recognise.h"

namespace rankrun {

void ProgressDiagnoser::Next(const NodeSnapshot& node, Instant now, Step& step) {
  if (const auto* failure = node.NewsOf<news::RankFailed>())
    hangs_.NoteFailure(*failure, node, now);
  if (std::optional<event::Trouble> stuck = stuck_exits_.Next(node, now, step)) {
    hangs_.NoteFailure(
        {Recognise(stuck->cause.traceback).is_timeout(), true, stuck->cause.exit_code}, node, now);
    stuck_exit_ = std::move(stuck);
  }
  // Not in the step that brings the verdict, which must reach the policy first.
  if (stuck_exit_ && !hangs_.AwaitsVerdict(node, now) && !node.NewsOf<event::Trouble>())
    step.findings.emplace_back(*std::exchange(stuck_exit_, std::nullopt));
  groups_.Next(node, now, step);
  hangs_.Next(node, now, step);

  paces_.Next(node, now, step);
  last_rank_.Next(node, now, step);
  helpers_.Next(node, now, step);
}

}  // namespace rankrun
