#include "supervisor/diagnose/memory/oom.h"

#include <algorithm>
#include <utility>

namespace rankrun {

namespace {

// A rank notices a loader's death at its next batch, or within its loader's 5 s poll.
constexpr Duration kHelperOomRemembered = 15s;

}  // namespace

void OomDetector::NoteKills(int64_t kills) { settled_kills_ = std::exchange(seen_kills_, kills); }

void OomDetector::Observe(const RankMemory& rank, bool leader_is_well, bool saw_death) {
  Rank& known = ranks_[rank.id.row];
  if (saw_death && seen_kills_ > known.when_well.kills) known.helper_killed_at = rank.latest.at;
  if (known.facts.largest.of != rank.id) known.facts.largest = {.of = rank.id};
  known.facts.peak = rank.history.peak();
  known.facts.budget = rank.budget;
  if (!leader_is_well) return;
  known.when_well.kills = std::max(known.when_well.kills, settled_kills_);
  // By the rank's end, the victim's memory is gone.
  if (rank.total() > known.facts.largest.usage.total()) known.facts.largest = rank.Use();
}

std::optional<OomKill> OomDetector::Attribute(const RankId& rank, bool of_helper, OomCounts counts,
                                              Instant now) const {
  const auto found = ranks_.find(rank.slot);
  if (found == ranks_.end()) return std::nullopt;
  const Rank& known = found->second;
  const bool lost_helper =
      (of_helper || !rank.is_tree()) && known.helper_killed_at >= now - kHelperOomRemembered;
  if (counts.kills <= known.when_well.kills && !lost_helper) return std::nullopt;
  OomKill kill = known.facts;
  if (!rank.is_tree()) {
    kill.largest = ranks_.contains(rank.row) ? ranks_.at(rank.row).facts.largest : MemoryUse();
    kill.peak = kill.largest.usage.total();
  }
  kill.of_helper = of_helper;
  kill.by_budget = counts.limit_hits > known.when_well.limit_hits;
  return kill;
}

}  // namespace rankrun
