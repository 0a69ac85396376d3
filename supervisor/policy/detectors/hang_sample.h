#pragma once

#include <optional>
#include <vector>

#include "supervisor/policy/tally.h"

namespace rankrun {

// What its own node sees of a rank.
struct HangSample {
  enum class Fate { kRunning, kFinished, kTimedOut, kFailed };

  RankStack stack;
  int local_rank = 0;
  Duration still_for{};  // since its last output, I/O, allocation, collective or burst of CPU
  bool busy = false;
  bool frozen = false;                // stopped, or stuck in the kernel
  bool keeps_gil = false;             // its agent did not answer
  std::vector<int64_t> active_links;  // TCP connections, but for the store
  std::optional<Duration> since_heartbeat;
  bool is_inner = false;
  std::optional<CollectiveState> collectives;  // if its agent counts them
  bool works = false;                          // it has moved about in PyTorch lately
  Fate fate = Fate::kRunning;                  // one that only lost a peer counts as running
};

}  // namespace rankrun
