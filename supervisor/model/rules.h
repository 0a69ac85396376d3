#pragma once

#include <csignal>
#include <set>

#include "base/units.h"

namespace rankrun {

enum class StopScope { kTree, kRank };

// The user's choices that decisions depend on.
struct Rules {
  bool is_command = false;     // under `rankrun exec`, what is started has no rank of its own
  bool is_unattended = false;  // restarts follow from the cause
  int max_restarts = 0;        // in a row, if it is unattended
  bool requeues = false;
  // The user has set that variable, to whatever value.
  bool has_own_nccl_timing = false;
  bool has_own_launch_blocking = false;
  std::set<int> no_retry_codes;
  Duration max_backoff = 15s;
  Duration shutdown_timeout = 30s;
  // Longer than the 2 s that torch_shm_manager waits before it cleans up and leaves.
  Duration linger = 5s;
  // How long a process may outlast SIGKILL. Freeing memory and GPU contexts takes many seconds.
  Duration kill_timeout = 30s;
  StopScope stop_scope = StopScope::kTree;
  bool waits_for_saves = false;  // before it sends a stop signal
  int checkpoint_signal = SIGUSR1;
  Duration checkpoint_timeout = 5min;
  // An attempt that must be recycled sooner may have got nowhere.
  Duration recycle_min_uptime = 5min;
};

}  // namespace rankrun
