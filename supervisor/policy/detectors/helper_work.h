#pragma once

// Tells which of the helpers that outlive a finished job are still copying or uploading. Pure.

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/units.h"

namespace rankrun {

struct HelperSample {
  pid_t pid = 0;
  std::string name;
  Bytes moved = 0;  // a running total of what it has written, read from a disk, or moved over TCP
  bool is_in_kernel = false;
  Bytes read = 0;  // likewise from anywhere, as when it imports or makes a checksum
};

class HelperWork {
 public:
  // A logger writes less than this in such a time.
  static constexpr Bytes kLeast = 64 * kKiB;
  static constexpr Duration kWindow = 5s;
  // Reads count for so much less, since a monitor keeps reading /proc.
  static constexpr int kReadsPerMoved = 32;
  // A busy logger never ends, so a helper has this long, and another second for each MiB.
  static constexpr Duration kAllowance = 10min;
  // As when an upload waits for its server to join the parts.
  static constexpr Duration kLongestPause = 25s;

  // Returns the names of those at work.
  std::vector<std::string> Observe(const std::vector<HelperSample>& helpers, Instant now);

 private:
  struct Helper {
    Bytes first = 0;
    Bytes marked = 0;
    Instant marked_at;
    std::optional<Instant> worked_at;
  };

  std::optional<Instant> began_at_;
  std::map<pid_t, Helper> helpers_;
};

}  // namespace rankrun
