#include "supervisor/diagnose/memory/recycle.h"

namespace rankrun {

namespace {

// For a program that takes no steps of PyTorch's.
constexpr Duration kTimeToInstallHandler = 10s;
constexpr Bytes kLeastLeak = 4 * kMiB;  // between two saves

}  // namespace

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
  const Bytes between_saves = (outlook.used - use.at_last_save.value_or(outlook.used)) * 5 / 4;
  if (use.at_last_save) {
    // What rises within each epoch and falls again does not add up.
    growth = std::min(between_saves, outlook.bytes_per_second ? growth
                                     : is_for_limit_          ? use.growth
                                                              : between_saves);
    from = std::max(from, use.peak);
  }
  use = {0, outlook.used, between_saves};
  if (is_for_limit_) growth = growth < kLeastLeak ? 0 : growth * 3 / 2;
  return growth > 0 ? from + growth : 0;
}

std::optional<Duration> SaveForecast::TimeToNextSave(Instant now) const {
  if (intervals_.empty()) return std::nullopt;
  return std::max<Duration>(since_ + std::ranges::max(intervals_) - now, 0s);
}

void RecycleWatch::Next(const NodeSnapshot& node, const std::vector<Budgeted>& budgets, Instant now,
                        Step& step) {
  if (node.NewsOf<news::AttemptBegan>()) {
    forecast_.BeginAttempt(now);
    forecast_without_helpers_.BeginAttempt(now);
  }
  FollowCheckpointSignal(node, now, step);
  if (!node.NewsOf<news::RanksSampled>() || !IsActive(node)) return;
  const std::optional<Instant> steps_began_at = node.first_backward_at();
  if (spec_.checkpoint_folder.empty()) {
    if (steps_began_at
            ? node.rows[0].sample.memory.at > *steps_began_at
            : !node.uses_torch() && now - node.attempt.started_at > kTimeToInstallHandler)
      CheckHandlers(node, step);
    return;
  }
  if (steps_began_at) {
    forecast_.NoteStepsBegan(*steps_began_at);
    forecast_without_helpers_.NoteStepsBegan(*steps_began_at);
  }
  for (const Budgeted& one : budgets) {
    forecast_.Observe(one.key(), one.outlook.used);
    forecast_without_helpers_.Observe(one.key(), one.without_helpers);
  }
}

void RecycleWatch::CheckHandlers(const NodeSnapshot& node, Step& step) {
  const int signal = spec_.rules.checkpoint_signal;
  const auto catches = [&](const Rank& tree) {
    return ((tree.sample.caught_signals >> (signal - 1)) & 1) != 0;
  };
  if (!std::exchange(has_checked_handlers_, true) && std::ranges::none_of(node.trees(), catches))
    step.findings.emplace_back(NoCheckpointHandler{signal});
}

// The stacks are taken beforehand, since the stop signal must not wait for them.
void RecycleWatch::FollowCheckpointSignal(const NodeSnapshot& node, Instant now, Step& step) {
  if (node.attempt.is_undisturbed || node.attempt.is_stopping || node.attempt.is_over) {
    inspect_at_.reset();
    if (!stacks_.empty() && std::ranges::any_of(node.trees(), &Rank::is_running))
      step.findings.emplace_back(OutlastedCheckpointSignal{stacks_, spec_.rules.is_command});
    return stacks_.clear();
  }
  const Duration timeout = spec_.rules.checkpoint_timeout;
  if (!inspect_at_) inspect_at_ = now + timeout - std::min<Duration>(timeout / 2, 2s);
  if (node.Inspected().stacks == Inspection::Stacks::kAll) stacks_ = node.StacksOfRunningRanks();
  if (!step.Reached(*inspect_at_, now)) return;
  inspect_at_ = Instant::max();
  step.requests.emplace_back(Inspection{Inspection::Stacks::kAll});
}

const RecycleWatch::Budgeted* RecycleWatch::Outgrower(const std::vector<Budgeted>& budgets,
                                                      bool renewals_hold_helpers, Instant now) {
  forecast_.NoteSave(now);
  forecast_without_helpers_.NoteSave(now);
  const Budgeted* first = nullptr;
  for (const Budgeted& one : budgets) {
    const auto mark = [&](double share) { return Amount{.share = share}.Of(one.outlook.budget); };
    const bool all_passes =
        forecast_.UseAtNextSave(one.key(), one.outlook) >
        mark(spec_.memory.recycles_by_forecast ? 1 : spec_.memory.recycle_share);
    // The room above the mark for renewals is left for fresh workers.
    const bool own_passes =
        forecast_without_helpers_.UseAtNextSave(one.key(), {.used = one.without_helpers}) >
        mark(spec_.memory.renew_share);
    const bool is_held =
        renewals_hold_helpers && !one.is_of_node && one.resource == Resource::kRam && !own_passes;
    if (all_passes && !is_held && first == nullptr) first = &one;
  }
  return first;
}

std::optional<AwaitedSave> RecycleWatch::SaveToAwait(const NodeSnapshot& node, Instant now,
                                                     Step& step) {
  if (!IsActive(node)) return std::nullopt;
  if (!spec_.checkpoint_folder.empty())
    return AwaitedSave{spec_.checkpoint_folder, node.gets_further, forecast_.TimeToNextSave(now)};
  CheckHandlers(node, step);
  return std::nullopt;
}

}  // namespace rankrun
