#include "supervisor/diagnose/progress/losses.h"

#include <cmath>
#include <numeric>

namespace rankrun {

namespace {

constexpr double kLeastLoss = 1.0 / 3;
constexpr Duration kLeastEvidence = 20s;
constexpr size_t kLooksRemembered = 20;

// With the GPU at work, it is no loss that the host has no core.
double LostTo(TimeLost::Reason reason, const TimeSpent& spent, bool on_gpu) {
  if (reason == TimeLost::Reason::kLoader) return spent.ShareOf(spent.loading);
  return spent.ShareOf(on_gpu ? std::min(spent.queued, spent.lasted - spent.waited) : spent.queued);
}

// The loss must show both lately and from the first step on, so that one evaluation is not enough.
std::optional<TimeLost> FindLoss(TimeLost::Reason reason, const NodeSnapshot& node) {
  std::vector<TimeLost> losses;
  for (const Rank& rank : node.ranks()) {
    const PaceLog* log = node.PaceOf(rank);
    if (log == nullptr || !rank.is_running) return std::nullopt;
    const Pace overall = log->Overall();
    if (overall.timed_steps < 2 || overall.spent.lasted < kLeastEvidence) return std::nullopt;
    const TimeSpent lately = log->Lately().spent;
    const double share = std::min(LostTo(reason, lately, log->on_gpu()), 1.0);
    // Twice the standard error of 16 glances a second.
    const double noise = 1 / std::sqrt(16 * ToSeconds(overall.spent.lasted));
    const bool lasts = LostTo(reason, overall.spent, log->on_gpu()) - noise > kLeastLoss;
    losses.push_back({reason, lasts ? share : 0, lately.lasted});
  }
  if (losses.empty()) return std::nullopt;
  std::ranges::sort(losses, {}, &TimeLost::share);
  // All wait for the latest loader, but a single rank without a core is a straggler.
  const TimeLost& loss =
      reason == TimeLost::Reason::kLoader ? losses.back() : losses[(losses.size() - 1) / 2];
  return loss.share > kLeastLoss ? std::optional(loss) : std::nullopt;
}

}  // namespace

void LossWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  using enum TimeLost::Reason;
  if (!node.attempt.trains() || node.attempt.placement.node_rank != 0 || now < looked_at_ + 1s)
    return;
  looked_at_ = now;
  cores_used_.push_front(node.cores_used());
  cores_used_.resize(std::min(cores_used_.size(), kLooksRemembered));
  std::optional<TimeLost> loss = FindLoss(kLoader, node);
  if (!loss) loss = FindLoss(kCores, node);
  if (!loss || told_.contains(loss->reason)) return;
  loss->cores = node.cores();
  const double used =
      std::reduce(cores_used_.begin(), cores_used_.end()) / static_cast<double>(cores_used_.size());
  if (loss->reason == kCores && !FillsItsCores(used, loss->cores)) return;
  told_.insert(loss->reason);
  step.findings.emplace_back(*loss);
}

}  // namespace rankrun
