#pragma once

// Tells a hung job from a slow one. Pure. docs/hangs.md gives the rule and its limits.

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "base/units.h"
#include "supervisor/policy/detectors/stall.h"

namespace rankrun {

struct Hang {
  // What sets the culprit apart, if anything does.
  enum class Sign {
    kFrozen,
    kOnlyRank,
    kSameStacks,
    kRarestStack,
    kNoneInCollective,
    kPeersSpin,
    kPeersWait,
    kWaitsElsewhere
  };

  HangSample culprit;
  Sign sign = Sign::kSameStacks;
  Duration timeout{};
  std::set<int> late_heartbeats;  // empty if it was told from the lack of progress
  std::optional<Stall> stall;     // if ranks wait in collectives; it then overrules the sign
};

// How long this node's ranks must have stood still before it asks the others. One node's asking is
// enough, so the later ones give the first time to do it.
Duration StillnessToAsk(Duration timeout, int node_rank, int nodes, Duration since_other_asked);

class HangDetector {
 public:
  explicit HangDetector(Duration timeout) : timeout_(timeout) {}

  // Takes the samples of all running ranks of the job, every eighth of the timeout or so.
  std::optional<Hang> Observe(const std::vector<HangSample>& samples, Instant now);
  // For a job that has been found hung.
  Hang Explain(const std::vector<HangSample>& samples) const;
  void Reset() { stuck_since_.reset(); }

 private:
  std::optional<Hang> JudgeHeartbeats(const std::vector<HangSample>& samples) const;
  bool HasMoved(const std::vector<HangSample>& samples) const;

  Duration timeout_;
  std::optional<Instant> stuck_since_;
  std::map<int, HangSample> previous_;
};

}  // namespace rankrun
