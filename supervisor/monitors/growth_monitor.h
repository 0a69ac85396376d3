#pragma once

#include <map>
#include <vector>
#include "supervisor/monitors/activity_monitor.h"
#include "supervisor/monitors/gpu_monitor.h"
#include "supervisor/policy/detectors/findings.h"

namespace rankrun {

// Asks the agents of a rank whose memory rises what grows, so that the answer is at hand when the
// rank is warned of or killed.
class GrowthMonitor {
 public:
  GrowthMonitor(AgentServer& agents, ActivityMonitor& activity, const GpuMonitor& gpus)
      : agents_(agents), activity_(activity), gpus_(gpus) {}

  void BeginAttempt() { ranks_.clear(); }
  // Call after each sample.
  void Look();
  // Whether a variable of some rank's loader workers is known to grow.
  bool GrowsInLoaders();
  // Adds what is known of the snapshot's rank.
  void Annotate(MemorySnapshot& snapshot);
  std::optional<GrowthCause> CauseOf(bool is_inner, int local_rank, Resource resource);

 private:
  struct Rank {
    GrowthTracker tracker;
    int64_t process = 0;
    std::vector<int64_t> asked;
    int workers = 0;  // when it last had any
    bool has_persistent_workers = false;
    bool has_map_style_workers = false;
  };

  void TakeAnswers(Rank& rank);
  void Inquire(Rank& rank, int census, std::vector<int64_t> workers);

  AgentServer& agents_;
  ActivityMonitor& activity_;
  const GpuMonitor& gpus_;
  std::map<std::pair<bool, int>, Rank> ranks_;  // by whether it is inner, and its local rank
};

}  // namespace rankrun
