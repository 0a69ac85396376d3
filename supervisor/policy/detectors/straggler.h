#pragma once

// Finds the ranks that the others keep waiting for. Pure. All ranks take equally long over a step,
// so the time that one waits less than its peers is the time that they wait for it.

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "supervisor/policy/tally.h"

namespace rankrun {

struct PaceSample {
  int rank = 0;
  int local_rank = 0;
  std::string host;
  int pid = 0;
  std::vector<TimeSpent> slices;  // newest first
  std::vector<LineTime> lines;
  int64_t throttle_reasons = 0;  // NVML's, that have held for most of that time
};

// Tells which of the driver's reasons for throttling have held for most of half a minute.
class ThrottleLog {
 public:
  void Add(int64_t reasons, Instant now);
  int64_t Lasting() const;

 private:
  std::deque<std::pair<Instant, int64_t>> samples_;
};

// The share of the job's time that the others wait for this rank.
struct Delay {
  int rank = 0;
  double share = 0;
};

struct Straggler {
  enum class Reason { kUnknown, kLoader, kCores, kThrottled, kOwnCode };

  std::vector<PaceSample> ranks;  // on one host, the slowest first
  bool is_whole_host = false;
  double cost = 0;  // as a share of the job's time
  Duration over{};
  Reason reason = Reason::kUnknown;
  // Of its time and of a usual rank's, the shares that go to the reason.
  double share = 0;
  double usual_share = 0;
  std::optional<LineTime> line;
  int64_t throttle_reasons = 0;
};

// Those that stand out from the noise, over the last slice or three.
std::vector<Delay> MeasureDelays(const std::vector<PaceSample>& samples);
// The costliest first.
std::vector<Straggler> FindStragglers(const std::vector<PaceSample>& samples);

}  // namespace rankrun
