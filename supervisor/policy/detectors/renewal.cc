#include "supervisor/policy/detectors/renewal.h"

#include <algorithm>
#include <utility>

namespace rankrun {

namespace {

// One that is in a long batch is renewed later, and must not hold up the others.
constexpr Duration kPatienceWithWorker = 2s;
constexpr Duration kFutileAfter = 3s;
// Of the limit, for all workers together.
constexpr Bytes kWorthRenewingIsOneIn = 32;

}  // namespace

void RenewalRounds::NoteDue(const std::vector<int64_t>& workers, bool is_draining, Bytes used,
                            Bytes limit, Instant now) {
  if (now - std::exchange(due_at_, now) > 2s || is_draining || workers.empty()) futile_since_ = now;
  if (workers.empty()) return;
  // The rest is for the successor itself, and for batches that are already ordered.
  room_ = std::max<Bytes>(limit - used, 0) / 4 / std::ssize(workers);
  if (asked_ || !waiting_.empty() || now < next_round_at_) return;
  const Duration futile_for = now - futile_since_;
  if (futile_for >= kFutileAfter && unanswered_ == 0) futile_growth_ = growth_;
  // Each question costs a worker a walk of its pages.
  next_round_at_ = now + std::clamp<Duration>(futile_for / 8, 200ms, 10s);
  waiting_.assign(workers.begin(), workers.end());
  least_growth_ = std::max(limit / kWorthRenewingIsOneIn / std::ssize(workers), 4 * kMiB);
  unanswered_ = static_cast<int>(workers.size());
  growth_ = 0;
}

void RenewalRounds::NoteAnswer(int64_t worker, bool was_renewed, Bytes growth) {
  if (asked_ == worker) {
    asked_.reset();
    --unanswered_;
    growth_ += growth;
  }
  if (!was_renewed) return;
  futile_since_ = due_at_;
  futile_growth_.reset();
}

std::optional<RenewalRounds::Question> RenewalRounds::NextQuestion(Instant now) {
  if (asked_ && now - asked_at_ < kPatienceWithWorker) return std::nullopt;
  asked_.reset();
  if (waiting_.empty()) return std::nullopt;
  const int64_t worker = waiting_.front();
  waiting_.pop_front();
  asked_ = worker;
  asked_at_ = now;
  return Question{worker, least_growth_, room_};
}

std::optional<Bytes> RenewalRounds::FreesTooLittle() const { return futile_growth_; }

}  // namespace rankrun
