#pragma once

#include <optional>
#include <string>

#include "base/units.h"

namespace rankrun {

// A cgroup v2 for each rank, beneath the launcher's own where that is delegated to its user:
//
//   own/rankrun-ID/launcher    the launcher and keepers, as `own` must be empty to share out memory
//                 /rank-N
//
// No process ever leaves `own`'s subtree. If others live in `own`, the groups serve only to kill.
struct RankCgroups {
  std::string folder;
  bool enabled_memory = false;  // in `own`, which is to be undone

  // `own`, if it is delegated.
  static std::optional<std::string> FindDelegated();
  // Moves the calling process.
  static std::optional<RankCgroups> Create(int ranks);
  // Kills what is in the ranks' groups, and puts `own` back as it was.
  void Dismantle() const;

  std::string GroupOf(int rank) const;
  // Sets memory.max, and gives the room left under it, if the group can be limited. It adds the
  // kernel's own memory and tmpfs pages beyond `counted_shared`, as those are no part of a budget.
  std::optional<Bytes> Limit(int rank, Bytes budget, Bytes counted_shared) const;
  void LiftLimit(int rank) const;
  // How often the group has met its own limit with nothing left to reclaim.
  int64_t LimitHits(int rank) const;
};

}  // namespace rankrun
