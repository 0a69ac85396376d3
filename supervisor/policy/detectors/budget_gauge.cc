#include "supervisor/policy/detectors/budget_gauge.h"

#include "supervisor/policy/amount.h"

namespace rankrun {

std::optional<Bytes> BudgetGauge::Mark(Crossing crossing, Bytes budget) const {
  if (passed_ >= crossing) return std::nullopt;
  if (crossing == Crossing::kOver) return budget;
  if (crossing == Crossing::kRecycle) {
    return recycle_share_ > 0 ? std::optional(Amount{.share = recycle_share_}.Of(budget))
                              : std::nullopt;
  }
  // A recycle that comes first is warning enough.
  if (recycle_share_ > 0 && recycle_share_ <= kWarningShare) return std::nullopt;
  return Amount{.share = kWarningShare}.Of(budget);
}

std::optional<Bytes> BudgetGauge::NextMark(Bytes budget) const {
  for (const Crossing crossing : {Crossing::kWarning, Crossing::kRecycle, Crossing::kOver}) {
    if (const std::optional<Bytes> mark = Mark(crossing, budget)) return mark;
  }
  return std::nullopt;
}

std::optional<Crossing> BudgetGauge::Pass(Bytes used, Bytes budget) {
  for (const Crossing crossing : {Crossing::kOver, Crossing::kRecycle, Crossing::kWarning}) {
    if (const std::optional<Bytes> mark = Mark(crossing, budget); mark && used > *mark) {
      return passed_ = crossing;
    }
  }
  return std::nullopt;
}

void BudgetGauge::Track(Bytes used, Bytes budget, Instant now) {
  if (2 * used < Amount{.share = recycle_share_}.Of(budget)) low_at_ = now;
}

}  // namespace rankrun
