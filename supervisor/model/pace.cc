#include "supervisor/model/pace.h"

namespace rankrun {

std::optional<double> Pace::steps_per_second() const {
  if (timed_steps <= 0 || stepping <= 0s) return std::nullopt;
  return static_cast<double>(timed_steps) / ToSeconds(stepping);
}

std::optional<double> Pace::loader_share() const {
  if (spent.lasted < 1s) return std::nullopt;
  return std::min(spent.ShareOf(spent.loading), 1.0);
}

void Pace::AddRank(const Pace& other) {
  if (other.loader_share() > loader_share()) spent = other.spent;
  if (other.steps > steps) *this = {other.steps, other.timed_steps, other.stepping, spent};
}

void Pace::AddAttempt(const Pace& later) {
  steps += later.steps;
  timed_steps += later.timed_steps;
  stepping += later.stepping;
  spent.Add(later.spent);
}

void PaceLog::Add(const Tally& tally) {
  on_gpu_ = tally.on_gpu;
  const int64_t new_steps = std::max<int64_t>(tally.steps - steps_, 0);
  steps_ += new_steps;
  if (std::exchange(was_paused_, false)) return;
  latest_.spent.Add(tally.spent);
  if (new_steps > 0) {
    latest_.steps += new_steps;
    latest_.stepped_at = std::max(latest_.stepped_at, latest_.spent.lasted - tally.step_age);
    if (first_.steps == 0) recent_ = {first_ = latest_};
  }
  if (recent_.empty() || latest_.steps == 0 || latest_.steps > recent_.back().steps)
    recent_.push_back(latest_);
  while (recent_.size() > 2 &&
         (recent_.size() > 128 || latest_.spent.lasted - recent_[1].spent.lasted >= kLately))
    recent_.pop_front();
}

Pace PaceLog::Between(const Mark& from, const Mark& to) const {
  const TimeSpent& before = from.spent;
  return {steps_,
          to.steps - from.steps,
          to.stepped_at - from.stepped_at,
          {to.spent.lasted - before.lasted, to.spent.waited - before.waited,
           to.spent.loading - before.loading, to.spent.queued - before.queued}};
}

Pace PaceLog::Lately() const {
  if (recent_.empty()) return {};
  Pace pace = Between(recent_.front(), latest_);
  // A step that is overdue lowers the rate.
  if (pace.timed_steps > 0)
    pace.stepping += std::max<Duration>(
        latest_.spent.lasted - latest_.stepped_at - 2 * pace.stepping / pace.timed_steps, 0s);
  return pace;
}

Pace PaceLog::Overall() const {
  return latest_.steps > first_.steps ? Between(first_, recent_.back())
                                      : Pace{.steps = steps_, .spent = latest_.spent};
}

}  // namespace rankrun
