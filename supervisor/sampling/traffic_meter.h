#pragma once

#include <map>
#include <vector>

#include "host/process/activity.h"
#include "host/process/process.h"

namespace rankrun {

// Follows one rank's TCP connections from look to look. /proc/PID/io does not count send and recv.
class TrafficMeter {
 public:
  // Since the look before.
  struct Traffic {
    Bytes moved = 0;
    Duration over{};
    std::vector<int64_t> active_links;  // by a number that both ends agree on
  };

  // A look that comes later than `longest_gap` after the one before only starts afresh.
  Traffic Look(const std::vector<Process>& tree, const std::map<uint64_t, TcpConnection>& all,
               uint16_t store_port, Duration longest_gap);

 private:
  std::map<uint64_t, Bytes> totals_;
  Instant looked_at_;
};

}  // namespace rankrun
