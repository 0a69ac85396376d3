#pragma once

#include <map>
#include <optional>

#include "supervisor/diagnose/memory/rank_memory.h"

namespace rankrun {

// The kernel's counts. It does not say whom it killed.
struct OomCounts {
  int64_t kills = 0;       // on the machine, or in this cgroup
  int64_t limit_hits = 0;  // of the rank's own cgroup
};

// Tells whether the OOM killer ended a rank: it did if the count has risen since the rank was last
// seen well.
class OomDetector {
 public:
  void Follow(int rank, OomCounts at_start) { ranks_[rank] = {at_start}; }
  // Call before each round of Observe, with a count that was read before the ranks were.
  void NoteKills(int64_t kills);
  // The kernel counts a kill before its victim shows it, so a count settles one round later.
  bool IsSettled(int64_t kills) const { return kills <= settled_kills_; }
  void Observe(const RankMemory& rank, bool leader_is_well, bool saw_death);
  // For a rank that died of SIGKILL, or that says a helper did. The counts are those of its tree.
  std::optional<OomKill> Attribute(const RankId& rank, bool of_helper, OomCounts counts,
                                   Instant now) const;

 private:
  struct Rank {
    OomCounts when_well;
    std::optional<Instant> helper_killed_at;
    OomKill facts;
  };

  std::map<int, Rank> ranks_;
  int64_t seen_kills_ = 0;
  int64_t settled_kills_ = 0;
};

}  // namespace rankrun
