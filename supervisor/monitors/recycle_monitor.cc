#include "supervisor/monitors/recycle_monitor.h"

#include <algorithm>

#include "base/exit_codes.h"
#include "host/kernel_features.h"
#include "supervisor/report/growth_diagnosis.h"
#include "supervisor/report/hang_diagnosis.h"
#include "supervisor/report/save_diagnosis.h"

namespace rankrun {

namespace {

constexpr Duration kTimeToInstallHandler = 10s;

bool MayCatch(const Process& process, int signal) {
  constexpr int kHighestListed = 31;
  return !KernelShowsSignalHandlers() || signal > kHighestListed ||
         ((process.caught_signals >> (signal - 1)) & 1) != 0;
}

}  // namespace

void RecycleMonitor::BeginAttempt() {
  forecast_.BeginAttempt(Clock::now());
  forecast_without_helpers_.BeginAttempt(Clock::now());
  overdue_.reset();
  stacks_.clear();
}

bool RecycleMonitor::IsActive() const {
  const NodePolicy& policy = parts_.policy;
  return parts_.spec.memory.recycle_share > 0 && policy.has_ranks_running() &&
         !policy.is_preflight() && policy.attempt()->is_undisturbed();
}

std::optional<Instant> RecycleMonitor::StepsBeganAt() const {
  std::optional<Instant> latest;
  for (const auto& [slot, startup] : parts_.agents.startups())
    latest = std::max(latest, startup.first_backward_at);
  return latest;
}

std::vector<RecycleMonitor::Budgeted> RecycleMonitor::Budgets() const {
  std::vector<Budgeted> all;
  const auto add = [&](int local_rank, const SampledRank& latest,
                       const std::map<int, Outlook>& vram, const std::optional<InnerRank>& inner) {
    const int key = 4 * local_rank + (inner ? 2 : 0);
    const int slot = inner ? 0 : local_rank;
    const Usage& usage = latest.sample.memory.usage;
    all.push_back({key, Resource::kRam, latest.ram, slot, inner, usage.own + usage.shared});
    if (vram.contains(local_rank))
      all.push_back({key + 1, Resource::kVram, vram.at(local_rank), slot, inner});
  };
  const std::map<int, Outlook> vram[] = {parts_.gpus.Outlooks(), parts_.gpus.InnerOutlooks()};
  for (int slot = 0; slot < parts_.spec.ranks; ++slot)
    add(slot, parts_.activity.SlotTree(slot).latest, vram[0], {});
  for (const ActivityMonitor::Rank& rank : parts_.activity.Ranks()) {
    if (rank.is_inner)
      add(rank.local_rank, rank.tree->latest, vram[1],
          InnerRank{rank.rank, rank.local_rank, rank.pid, rank.process});
  }
  std::erase_if(all, [](const Budgeted& one) { return one.outlook.budget == 0; });
  return all;
}

void RecycleMonitor::Look() {
  if (!IsActive()) return;
  const Instant now = Clock::now();
  const std::optional<Instant> steps_began_at = StepsBeganAt();
  if (!watches_saves()) {
    const bool uses_torch = std::ranges::any_of(
        parts_.agents.startups(), [](const auto& slot) { return slot.second.uses_torch; });
    if (steps_began_at ||
        (!uses_torch && now - parts_.policy.attempt()->started_at() > kTimeToInstallHandler))
      CheckHandlers();
    return;
  }
  if (steps_began_at) {
    forecast_.NoteStepsBegan(*steps_began_at);
    forecast_without_helpers_.NoteStepsBegan(*steps_began_at);
  }
  for (const Budgeted& one : Budgets()) {
    forecast_.Observe(one.key, one.outlook.used);
    forecast_without_helpers_.Observe(one.key, one.without_helpers);
  }
}

void RecycleMonitor::CheckHandlers() {
  if (std::exchange(has_checked_handlers_, true)) return;
  const int signal = parts_.spec.rules.checkpoint_signal;
  for (int slot = 0; slot < parts_.spec.ranks; ++slot) {
    const std::vector<Process> tree = parts_.keepers.ProcessesOf(slot);
    if (std::ranges::any_of(tree, [&](const Process& one) { return MayCatch(one, signal); }))
      return;
  }
  parts_.console.Say(DescribeNoHandler(signal));
}

// For a command that starts its own ranks, it is that of the largest.
std::optional<GrowthCause> RecycleMonitor::GrowthOf(const Budgeted& budgeted) const {
  if (budgeted.inner)
    return parts_.growth.CauseOf(true, budgeted.inner->local_rank, budgeted.resource);
  const std::vector<ActivityMonitor::Rank> ranks = parts_.activity.Ranks();
  if (ranks.empty() || !ranks[0].is_inner)
    return parts_.growth.CauseOf(false, budgeted.slot, budgeted.resource);
  const auto size = [](const ActivityMonitor::Rank& rank) { return rank.tree->latest.ram.used; };
  return parts_.growth.CauseOf(true, std::ranges::max(ranks, {}, size).local_rank,
                               budgeted.resource);
}

Cause RecycleMonitor::CauseFor(const Budgeted& budgeted) const {
  const bool of_ram = budgeted.resource == Resource::kRam;
  Cause cause{.kind = of_ram ? CauseKind::kRssBudget : CauseKind::kVramBudget,
              .exit_code = kExitOutOfMemory,
              .local_rank = budgeted.slot,
              .what = "would pass --recycle-at before the next save, and is recycled",
              .details = {{"using", fmt::format("{} of {} ({})", FormatSize(budgeted.outlook.used),
                                                FormatSize(budgeted.outlook.budget),
                                                of_ram ? "--max-rss" : "--max-vram")}}};
  if (const auto grows = GrowthOf(budgeted))
    cause.details.push_back({"grows", Describe(*grows, budgeted.resource)});
  return OfInnerRank(std::move(cause), budgeted.inner);
}

bool RecycleMonitor::RenewalsHoldHelpers() const {
  const MemorySpec& memory = parts_.spec.memory;
  return memory.renew_share > 0 && memory.renew_share < memory.recycle_share &&
         !parts_.renewals.FallsShort() &&
         (parts_.renewals.has_renewed() || parts_.growth.GrowsInLoaders());
}

void RecycleMonitor::OnSave() {
  if (!IsActive()) return;
  forecast_.NoteSave(Clock::now());
  forecast_without_helpers_.NoteSave(Clock::now());
  std::optional<Cause> cause = overdue_;
  const MemorySpec& memory = parts_.spec.memory;
  const bool renews = RenewalsHoldHelpers();
  for (const Budgeted& one : Budgets()) {
    const auto mark = [&](double share) { return Amount{.share = share}.Of(one.outlook.budget); };
    const bool all_passes =
        forecast_.UseAtNextSave(one.key, one.outlook) > mark(memory.recycle_share);
    // The room above the mark for renewals is left for fresh workers.
    const bool own_passes = forecast_without_helpers_.UseAtNextSave(
                                one.key, {.used = one.without_helpers}) > mark(memory.renew_share);
    const bool is_held = renews && one.resource == Resource::kRam && !own_passes;
    if (all_passes && !is_held && !cause) cause = CauseFor(one);
  }
  if (!cause || !parts_.saves.gets_further()) return;
  const SaveNews news{parts_.spec.checkpoint_folder};
  cause->details.push_back({"recycle", fmt::format("the job has just saved {}, and restarts now",
                                                   news.PathOf(parts_.policy.plan().saves.name))});
  on_event_(event::RecycleRequested{.cause = std::move(*cause), .follows_save = true});
}

Event RecycleMonitor::Amend(Event event) {
  auto* notice = std::get_if<event::Noticed>(&event);
  const auto* request = std::get_if<event::RecycleRequested>(&event);
  if ((request == nullptr && (notice == nullptr || !notice->forecast)) || !IsActive()) return event;
  if (!watches_saves()) {
    CheckHandlers();
    return event;
  }
  const Detail wait =
      !parts_.saves.gets_further()
          ? Detail{"recycle", "none, since the job has not gone on from its last save"}
          : DescribeWaitForSave(
                parts_.spec.checkpoint_folder, forecast_.TimeToNextSave(Clock::now()),
                notice != nullptr ? std::optional(notice->forecast->time_to_limit) : std::nullopt);
  if (request != nullptr) {
    overdue_ = request->cause;
    notice = &event.emplace<event::Noticed>(event::Noticed{*overdue_});
  }
  notice->cause.details.push_back(wait);
  return event;
}

void RecycleMonitor::OnSignal(const action::Signal& signal) {
  const Duration timeout = parts_.spec.rules.checkpoint_timeout;
  if (signal.recipients == Recipients::kHandlers)
    return get_stacks_.SetAfter(timeout - std::min<Duration>(timeout / 2, 2s));
  get_stacks_.Cancel();
  const std::string stacks = std::exchange(stacks_, {});
  if (!stacks.empty() &&
      std::ranges::any_of(parts_.policy.attempt()->ranks(), &RankHistory::running))
    parts_.console.Say("these ranks did not exit after the checkpoint signal:\n" + stacks);
}

// Beforehand, since the stop signal must not wait for them.
void RecycleMonitor::GetStacks() {
  if (!parts_.policy.has_ranks_running()) return;
  parts_.activity.GetStacks([this](const std::vector<ActivityMonitor::Stack>& found) {
    if (!parts_.policy.attempt()->is_stopping())
      stacks_ = FormatHungStacks(StacksOf(found), parts_.spec.has_ranks);
  });
}

}  // namespace rankrun
