#pragma once

// Tells a hung job from a slow one. Pure. docs/inspecting.md gives the rule and its limits.

#include <map>
#include <optional>
#include <vector>

#include "supervisor/policy/cause.h"
#include "supervisor/policy/stacks.h"

namespace rankrun {

// What its own node sees of a rank that is running.
struct Pulse {
  RankStack stack;
  int local_rank = 0;
  Duration still_for{};  // since its last output, I/O, allocation or end of a burst of CPU
  bool busy = false;
  bool frozen = false;                // stopped, or stuck in the kernel
  std::vector<int64_t> active_links;  // TCP connections, but for the store
  std::optional<Duration> since_heartbeat;
};

class HangJudge {
 public:
  explicit HangJudge(Duration timeout) : timeout_(timeout) {}

  // Takes the pulses of all running ranks of the job, every eighth of the timeout or so.
  std::optional<Cause> Observe(const std::vector<Pulse>& pulses, Instant now);
  void Reset() { stuck_since_.reset(); }

 private:
  std::optional<Cause> JudgeHeartbeats(const std::vector<Pulse>& pulses) const;
  bool HasMoved(const std::vector<Pulse>& pulses) const;

  Duration timeout_;
  std::optional<Instant> stuck_since_;
  std::map<int, Pulse> previous_;
};

}  // namespace rankrun
