#pragma once

#include <map>
#include <vector>

#include "host/activity.h"
#include "host/process.h"

namespace rankrun {

// Follows one rank's TCP connections from look to look. /proc/PID/io does not count send and recv.
class TrafficMeter {
 public:
  // A look that comes later than `longest_gap` after the one before only starts afresh.
  void Look(const std::vector<Process>& tree, const std::map<uint64_t, TcpConnection>& all,
            uint16_t store_port, Duration longest_gap);

  // When it last moved data faster than a logger does.
  Instant worked_at() const { return worked_at_; }
  // Connections that moved data since the look before, by a number that both ends agree on.
  const std::vector<int64_t>& active_links() const { return active_links_; }

 private:
  std::map<uint64_t, Bytes> totals_;
  Instant looked_at_;
  Instant worked_at_;
  std::vector<int64_t> active_links_;
};

}  // namespace rankrun
