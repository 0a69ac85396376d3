#pragma once

// The table of ranks. Nothing else knows how to tell who is one.

#include "supervisor/model/snapshot.h"

namespace rankrun {

inline constexpr size_t kMostInnerRanks = 256;

// A rank that the command has started by itself.
struct InnerRank {
  int rank = 0;
  int local_rank = 0;  // no two have the same
  int64_t python = 0;
};

// By rank. None if the command is its own only rank. Those that have ended stay until replaced.
std::vector<InnerRank> FindInnerRanks(const PythonProcesses& processes);

// Brings the rows up to date with what the keepers and agents have told, and keeps their samples.
void UpdateRanks(const std::vector<RankHistory>& trees, const std::vector<InnerRank>& inner,
                 const std::map<int, Startup>& startups, Instant now, NodeSnapshot& node);

}  // namespace rankrun
