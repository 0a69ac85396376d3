#include "supervisor/model/activity.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace rankrun {

namespace {

constexpr size_t kRecentSamples = 60;
// A second. Less may be only a logger, or a poll.
constexpr double kWorkingTransfer = 64.0 * kKiB;
constexpr double kWorkingFaults = 200;

}  // namespace

void ActivityTracker::Add(const RankSample& sample) {
  const Instant now = sample.memory.at;
  if (now - paced_at_ < 900ms) return;
  const double seconds = ToSeconds(now - std::exchange(paced_at_, now));
  const RankSample before = std::exchange(paced_, sample);

  cpu_share_ = std::max(ToSeconds(sample.cpu - before.cpu), 0.0) / seconds;
  if (is_busy()) busy_at_ = now;
  if (static_cast<double>(sample.transferred - before.transferred) > kWorkingTransfer * seconds ||
      static_cast<double>(sample.faults - before.faults) > kWorkingFaults * seconds ||
      std::abs(sample.memory.usage.total() - before.memory.usage.total()) > 4 * kMiB) {
    active_at_ = std::max(active_at_, now);
  }
  recent_memory_.push_back(sample.memory.usage.total());
  if (recent_memory_.size() > kRecentSamples) recent_memory_.pop_front();
}

void ActivityTracker::NoteOutput(Bytes written, Bytes teed, Instant now) {
  const bool has_written = std::exchange(written_, written) < written;
  if (std::exchange(teed_, teed) != teed || has_written) output_at_ = active_at_ = now;
}

void ActivityTracker::NoteTraffic(Bytes moved, Duration over, Instant now) {
  if (static_cast<double>(moved) > kWorkingTransfer * std::max(ToSeconds(over), 0.1))
    traffic_at_ = now;
}

}  // namespace rankrun
