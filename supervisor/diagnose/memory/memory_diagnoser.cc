#include "supervisor/diagnose/memory/memory_diagnoser.h"

#include "base/exit_codes.h"
#include "supervisor/diagnose/memory/gpu_release.h"

namespace rankrun {

namespace {

using Remedy = event::Trouble::Remedy;

constexpr size_t kMostWorkersAsked = 16;
constexpr size_t kMostXids = 8;
// Every kill causes this one.
constexpr int kXidOfCleanup = 45;

Cause OverBudget(const MemoryUse& use, Fact fact) {
  return {.kind = use.resource == Resource::kRam ? CauseKind::kRssBudget : CauseKind::kVramBudget,
          .exit_code = kExitOutOfMemory,
          .rank = use.of,
          .facts = {std::move(fact)}};
}

// Once an attempt is ending, a notice would only distract from the reason.
void Notify(Cause cause, const NodeSnapshot& node, Instant now, Step& step) {
  cause.host = node.attempt.host;
  cause.after = now - node.attempt.started_at;
  if (node.attempt.is_steady) step.findings.emplace_back(Notice{std::move(cause)});
}

}  // namespace

void MemoryDiagnoser::Next(const NodeSnapshot& node, Instant now, Step& step) {
  if (node.NewsOf<news::AttemptBegan>()) {
    growths_.clear();
    overdue_.reset();
    xids_.clear();
    used_gpus_.clear();
  }
  for (auto& [row, growth] : growths_) {
    for (const int64_t number : growth.asked) {
      if (const PythonProcess* python = node.Python(number))
        growth.tracker.Add(number, number != growth.python, growth.workers, python->census);
    }
  }
  const bool is_sampled =
      node.NewsOf<news::RanksSampled>() && !node.attempt.is_stopping && !node.attempt.is_preflight;
  for (const Rank& rank : node.ranks()) {
    if (is_sampled && rank.is_running && rank.python != 0) FollowGrowth(rank, node, now, step);
  }
  if (const auto* sampled = node.NewsOf<news::GpusSampled>())
    NoteGpus(node, sampled->is_of_release, step);
  recycles_.Next(node, is_sampled ? Budgets(node) : std::vector<RecycleWatch::Budgeted>(), now,
                 step);
  if (std::exchange(saves_, node.saves.saves.count) != node.saves.saves.count)
    OnSave(node, now, step);

  for (const VramDetector::Alarm& alarm : vram_.Next(node, step))
    std::visit([&](const auto& one) { Judge(one, node, now, step); }, alarm);
  if (const auto* crossed = node.NewsOf<BudgetCrossed>()) Judge(*crossed, node, now, step);
  if (const auto* found = node.NewsOf<LeakFound>()) Judge(*found, node, now, step);
  if (const auto* shortage = node.NewsOf<Shortage>()) Judge(*shortage, node, now, step);
  if (const auto* hidden = node.NewsOf<HiddenProcess>())
    Notify({.rank = hidden->of, .facts = {*hidden}}, node, now, step);
  if (const auto* deleted = node.NewsOf<StateDeleted>())
    Notify({.facts = {*deleted}}, node, now, step);
  if (const auto* answer = node.NewsOf<RenewalAnswer>(); answer != nullptr && answer->was_renewed) {
    const RankId& rank = RankAbove(*answer, node);
    step.findings.emplace_back(
        LoaderRenewed{rank.rank, answer->growth, GrowthOf(rank.row, Resource::kRam)});
  }
  // Under --unattended, a rank is free to be large.
  const bool is_large_allowed = spec_.rules.is_unattended && !spec_.memory.has_rss_budget();
  if (std::optional<RenewalDue> due = renewals_.Next(node, now, step);
      due && (due->has_workers || !is_large_allowed)) {
    due->use = Annotated(due->use);
    Notify({.kind = due->frees_only ? CauseKind::kExit : CauseKind::kRssBudget,
            .rank = due->use.of,
            .facts = {*due}},
           node, now, step);
  }
}

void MemoryDiagnoser::FollowGrowth(const Rank& rank, const NodeSnapshot& node, Instant now,
                                   Step& step) {
  Growth& growth = growths_[rank.id.row];
  if (growth.python != rank.python) growth = {.python = rank.python};
  std::vector<int64_t> workers = LoadersOf(node.pythons, rank.python);
  if (!workers.empty()) {
    growth.workers = static_cast<int>(workers.size());
    growth.has_persistent_workers = std::ranges::any_of(
        workers, [&](int64_t one) { return node.pythons.at(one).is_persistent; });
    growth.has_map_style_workers = std::ranges::any_of(
        workers, [&](int64_t one) { return !node.pythons.at(one).is_iterable; });
  }
  const Bytes room =
      std::min(rank.ram.room.value_or(0), node.rows[rank.id.slot].ram.room.value_or(0));
  const Outlook vram = vram_.OutlookOf(rank.id.row).value_or(Outlook{.room = 0});
  const std::optional<int> census =
      growth.tracker.Observe({now, rank.sample.memory.usage, room, vram.used,
                              vram.room.value_or(room), rank.startup.steps_began_at()});
  if (!census) return;
  workers.resize(std::min(workers.size(), kMostWorkersAsked));
  growth.asked = std::move(workers);
  growth.asked.push_back(rank.python);
  for (const int64_t number : growth.asked) {
    // Its imports would make a Python forget to die of a KeyboardInterrupt.
    if (const PythonProcess* python = node.Python(number);
        python != nullptr && !python->failure.value_or(PythonFailure()).is_uncaught)
      step.requests.emplace_back(request::TakeCensus{number, *census});
  }
}

void MemoryDiagnoser::NoteGpus(const NodeSnapshot& node, bool is_of_release, Step& step) {
  if (!node.gpus_at_start) return;
  if (!std::exchange(has_seen_gpus_, true))
    std::ranges::move(FindBusyGpus(*node.gpus_at_start), std::back_inserter(step.findings));
  for (const GpuSample& gpu : node.gpus.gpus) {
    if (std::ranges::any_of(gpu.users, [](const GpuUser& user) { return user.owner.has_value(); }))
      used_gpus_.insert(gpu.index);
  }
  for (const Xid& xid : node.gpus.xids) {
    // By the first sample, since a GPU that has failed may be missing from later ones.
    const GpuSample* gpu = node.gpus_at_start->Find(xid.gpu);
    if (gpu == nullptr || !gpu->is_of_job || xid.number == kXidOfCleanup ||
        xids_.size() >= kMostXids || std::ranges::count(xids_, xid) > 0)
      continue;
    xids_.push_back(xid);
    if (!is_of_release) step.findings.emplace_back(xid);
  }
}

std::optional<GrowthCause> MemoryDiagnoser::GrowthOf(int row, Resource resource) const {
  return growths_.contains(row) ? growths_.at(row).tracker.CauseOf(resource) : std::nullopt;
}

MemoryUse MemoryDiagnoser::Annotated(MemoryUse use) const {
  const MemorySpec& memory = spec_.memory;
  use.has_budget =
      use.resource == Resource::kRam ? memory.has_rss_budget() : memory.has_vram_budget();
  use.recycles = memory.recycles();
  use.renews = memory.renew_share > 0;
  use.watches_saves = !spec_.checkpoint_folder.empty();
  if (const auto growth = growths_.find(use.of.row); growth != growths_.end()) {
    use.grows = growth->second.tracker.CauseOf(use.resource);
    use.has_renewable_loaders = growth->second.has_map_style_workers;
    use.has_persistent_loaders = growth->second.has_persistent_workers;
  }
  return use;
}

void MemoryDiagnoser::Judge(BudgetCrossed crossed, const NodeSnapshot& node, Instant now,
                            Step& step) {
  crossed.use = Annotated(crossed.use);
  Cause cause = OverBudget(crossed.use, crossed);
  if (crossed.crossing == Crossing::kOver && crossed.is_enforced)
    return (void)step.findings.emplace_back(event::Trouble{Remedy::kKillRank, std::move(cause)});
  if (crossed.crossing == Crossing::kRecycle) {
    const std::optional<AwaitedSave> save = recycles_.SaveToAwait(node, now, step);
    if (!save)
      return (void)step.findings.emplace_back(event::Trouble{Remedy::kRecycle, std::move(cause)});
    overdue_ = cause;
    cause.facts.emplace_back(*save);
  }
  Notify(std::move(cause), node, now, step);
}

void MemoryDiagnoser::Judge(LeakFound found, const NodeSnapshot& node, Instant now, Step& step) {
  const MemoryUse& use = found.use = Annotated(found.use);
  // By the rank's own rate, so that one leak is told once, however many limits it nears.
  const Trend trend = use.whole > 0 ? found.leak.trend : use.trend.value_or(Trend());
  if ((use.grows && LevelsOff(*use.grows)) || !forecasts_[use.resource].Admits({trend})) return;
  Cause cause{.rank = use.of, .facts = {found}};
  if (std::optional<AwaitedSave> save = recycles_.SaveToAwait(node, now, step)) {
    save->time_left = found.leak.time_to_limit;
    cause.facts.emplace_back(*save);
  }
  Notify(std::move(cause), node, now, step);
}

void MemoryDiagnoser::Judge(Shortage shortage, const NodeSnapshot& node, Instant now,
                            Step& step) const {
  if (!shortage.victim) return Notify({.facts = {shortage}}, node, now, step);
  shortage.victim = Annotated(*shortage.victim);
  step.findings.emplace_back(event::Trouble{Remedy::kKillRank,
                                            {.kind = CauseKind::kNodeMemory,
                                             .exit_code = kExitOutOfMemory,
                                             .rank = shortage.victim->of,
                                             .facts = {shortage}}});
}

std::vector<RecycleWatch::Budgeted> MemoryDiagnoser::Budgets(const NodeSnapshot& node) const {
  std::vector<RecycleWatch::Budgeted> all;
  for (const Rank& rank : node.counts_trees ? node.trees() : std::span(node.rows)) {
    const Usage& usage = rank.sample.memory.usage;
    if (rank.ram.budget > 0)
      all.push_back({rank.id, Resource::kRam, rank.ram, usage.own + usage.shared});
    if (const auto vram = vram_.OutlookOf(rank.id.row); vram && vram->budget > 0)
      all.push_back({rank.id, Resource::kVram, *vram});
  }
  if (!spec_.memory.recycles_by_forecast) return all;
  const Rank& largest =
      *std::ranges::max_element(node.trees(), {}, [](const Rank& tree) { return tree.ram.used; });
  Outlook whole;
  for (const Rank& tree : node.trees()) {
    whole.used += tree.ram.used;
    whole.budget += tree.ram.used + tree.ram.room_on_node;
    if (tree.ram.bytes_per_second)
      whole.bytes_per_second = whole.bytes_per_second.value_or(0) + *tree.ram.bytes_per_second;
  }
  // With no room at all, others have taken it.
  if (whole.budget > whole.used) all.push_back({largest.id, Resource::kRam, whole, 0, true});
  return all;
}

void MemoryDiagnoser::OnSave(const NodeSnapshot& node, Instant now, Step& step) {
  if (!recycles_.IsActive(node)) return;
  const auto grows_in_loaders = [](const auto& growth) {
    const std::optional<GrowthCause>& cause = growth.second.tracker.CauseOf(Resource::kRam);
    return cause && !cause->growers.empty() && cause->growers[0].workers > 0;
  };
  const MemorySpec& memory = spec_.memory;
  const bool renews = memory.renew_share > 0 &&
                      (memory.recycles_by_forecast || memory.renew_share < memory.recycle_share) &&
                      !renewals_.FallsShort() &&
                      (renewals_.has_renewed() || std::ranges::any_of(growths_, grows_in_loaders));
  const std::vector<RecycleWatch::Budgeted> budgets = Budgets(node);
  std::optional<Cause> cause = overdue_;
  if (const auto* one = recycles_.Outgrower(budgets, renews, now); one != nullptr && !cause) {
    // What grows in a whole command is taken to be what grows in its largest rank.
    const int row = !one->id.is_tree() || node.counts_trees
                        ? one->id.row
                        : std::ranges::max_element(node.ranks(), {}, [](const Rank& rank) {
                            return rank.ram.used;
                          })->id.row;
    const MemoryUse use{.resource = one->resource,
                        .of = one->id,
                        .usage = {.own = one->outlook.used},
                        .grows = GrowthOf(row, one->resource)};
    using enum OutgrowsSaves::Limit;
    cause = OverBudget(use, OutgrowsSaves{use, one->outlook.budget,
                                          one->is_of_node               ? kNode
                                          : memory.recycles_by_forecast ? kBudget
                                                                        : kRecycleAt});
    if (one->is_of_node) cause->kind = CauseKind::kNodeMemory;
  }
  if (!cause || !node.gets_further) return;
  cause->facts.emplace_back(FreshSave{node.saves.PathOf(node.saves.saves.name)});
  step.findings.emplace_back(event::Trouble{Remedy::kRecycle, std::move(*cause)});
}

}  // namespace rankrun
