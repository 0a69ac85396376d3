#include "supervisor/diagnose/progress/learnt_timeout.h"

namespace rankrun {

void LearntTimeout::Observe(Duration pause, bool has_pace) {
  if (pause < pause_) longest_pause_ = std::max(longest_pause_, pause_);
  pause_ = pause;
  has_pace_ |= has_pace;
}

Duration LearntTimeout::For(const NodeSnapshot& node, Instant now) const {
  const Plan& plan = node.plan;
  // It is a guess, which may restart an unattended job but never end it.
  const int spent =
      plan.saves.count > plan.counters.lessons.saves ? 0 : plan.counters.restarts_spent();
  if (plan.is_unattended && spent >= plan.max_restarts) return kNever;
  // If it was wrong before, the job gets longer. And the more a restart would lose, the longer too.
  const Duration least = kShortest * (1 << std::min(plan.counters.hangs, 4));
  const Duration trained = now - node.first_backward_at().value_or(node.attempt.started_at);
  const Duration unsaved = std::min(trained, node.saves.age.value_or(trained)) - pause_;
  const Duration timeout = has_pace_ ? std::min(std::max(least, unsaved), kUsual) : kUsual;
  return std::max(timeout, 5 * longest_pause_);
}

}  // namespace rankrun
