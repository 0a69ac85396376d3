#include "supervisor/policy/detectors/recycle.h"

namespace rankrun {

void SaveForecast::BeginAttempt(Instant now) {
  uses_.clear();
  since_ = now;
  saves_ = 0;
}

void SaveForecast::NoteStepsBegan(Instant at) {
  if (saves_ > 0 || at <= since_) return;
  since_ = at;
  uses_.clear();
}

void SaveForecast::Observe(int key, Bytes used) {
  uses_[key].peak = std::max(uses_[key].peak, used);
}

void SaveForecast::NoteSave(Instant now) {
  intervals_.push_back(now - std::exchange(since_, now));
  if (intervals_.size() > 3) intervals_.pop_front();
  ++saves_;
}

Bytes SaveForecast::UseAtNextSave(int key, const Outlook& outlook) {
  Use& use = uses_[key];
  // The sample is up to half a second old, and the next interval may be longer.
  const double seconds = 1.1 * ToSeconds(std::ranges::max(intervals_)) + 0.5;
  auto growth = static_cast<Bytes>(outlook.bytes_per_second.value_or(0) * seconds);
  Bytes from = outlook.used;
  if (use.at_last_save) {
    // What rises within each epoch and falls again does not add up.
    const Bytes between_saves = (outlook.used - *use.at_last_save) * 5 / 4;
    growth = outlook.bytes_per_second ? std::min(growth, between_saves) : between_saves;
    from = std::max(from, use.peak);
  }
  use = {0, outlook.used};
  return growth > 0 ? from + growth : 0;
}

std::optional<Duration> SaveForecast::TimeToNextSave(Instant now) const {
  if (intervals_.empty()) return std::nullopt;
  return std::max<Duration>(since_ + std::ranges::max(intervals_) - now, 0s);
}

}  // namespace rankrun
