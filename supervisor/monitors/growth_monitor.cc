#include "supervisor/monitors/growth_monitor.h"

#include <fmt/format.h>
#include <algorithm>

namespace rankrun {

namespace {

constexpr size_t kMostWorkersAsked = 16;

}  // namespace

void GrowthMonitor::Look() {
  const std::map<int, Outlook> vram[] = {gpus_.Outlooks(), gpus_.InnerOutlooks()};
  for (const ActivityMonitor::Rank& of : activity_.Ranks()) {
    if (!of.is_running || of.process == 0) continue;
    Rank& rank = ranks_[{of.is_inner, of.local_rank}];
    if (rank.process != of.process) rank = {.process = of.process};
    TakeAnswers(rank);
    const std::vector<int64_t> workers = agents_.LoadersOf(of.process);
    if (!workers.empty()) {
      rank.workers = static_cast<int>(workers.size());
      rank.has_persistent_workers = std::ranges::any_of(
          workers, [&](int64_t one) { return agents_.processes().at(one).is_persistent; });
      rank.has_map_style_workers = std::ranges::any_of(
          workers, [&](int64_t one) { return !agents_.processes().at(one).is_iterable; });
    }
    const SampledRank& latest = of.tree->latest;
    const auto on_gpu = vram[of.is_inner].find(of.local_rank);
    const auto startup = agents_.startups().find(of.slot);
    GrowthTracker::Reading reading{
        Clock::now(), latest.sample.memory.usage,
        std::min(latest.ram.room.value_or(0),
                 activity_.SlotTree(of.slot).latest.ram.room.value_or(0))};
    if (on_gpu != vram[of.is_inner].end()) {
      reading.vram = on_gpu->second.used;
      reading.vram_room = on_gpu->second.room.value_or(reading.ram_room);
    }
    if (startup != agents_.startups().end())
      reading.steps_began_at = startup->second.steps_began_at();
    if (const auto census = rank.tracker.Observe(reading)) Inquire(rank, *census, workers);
  }
}

void GrowthMonitor::TakeAnswers(Rank& rank) {
  for (const int64_t number : rank.asked) {
    if (const auto process = agents_.processes().find(number); process != agents_.processes().end())
      rank.tracker.Add(number, number != rank.process, rank.workers, process->second.census);
  }
}

void GrowthMonitor::Inquire(Rank& rank, int census, std::vector<int64_t> workers) {
  workers.resize(std::min(workers.size(), kMostWorkersAsked));
  rank.asked = std::move(workers);
  rank.asked.push_back(rank.process);
  for (const int64_t number : rank.asked) {
    const auto process = agents_.processes().find(number);
    // Its imports would make a Python forget to die of a KeyboardInterrupt.
    if (process != agents_.processes().end() &&
        !process->second.failure.value_or(PythonFailure()).is_uncaught)
      agents_.Ask(number, fmt::format("census {}", census));
  }
}

std::optional<GrowthCause> GrowthMonitor::CauseOf(bool is_inner, int local_rank,
                                                  Resource resource) {
  const auto rank = ranks_.find({is_inner, local_rank});
  if (rank == ranks_.end()) return std::nullopt;
  TakeAnswers(rank->second);
  return rank->second.tracker.CauseOf(resource);
}

bool GrowthMonitor::GrowsInLoaders() {
  return std::ranges::any_of(ranks_, [this](const auto& entry) {
    const auto cause = CauseOf(entry.first.first, entry.first.second, Resource::kRam);
    return cause && !cause->growers.empty() && cause->growers[0].workers > 0;
  });
}

void GrowthMonitor::Annotate(MemorySnapshot& snapshot) {
  const std::pair key(snapshot.inner.has_value(),
                      snapshot.inner ? snapshot.inner->local_rank : snapshot.rank);
  if (!ranks_.contains(key)) return;
  snapshot.grows = CauseOf(key.first, key.second, snapshot.resource);
  snapshot.has_renewable_loaders = ranks_.at(key).has_map_style_workers;
  snapshot.has_persistent_loaders = ranks_.at(key).has_persistent_workers;
}

}  // namespace rankrun
