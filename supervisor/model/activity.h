#pragma once

#include <deque>

#include "supervisor/model/samples.h"

namespace rankrun {

// Tells from one rank's samples when it last did something.
class ActivityTracker {
 public:
  ActivityTracker() = default;
  explicit ActivityTracker(Instant now) : output_at_(now), active_at_(now), paced_at_(now) {}

  void Add(const RankSample& sample);
  // Both are running totals: of the rank's own writes, and of what came through --tee.
  void NoteOutput(Bytes written, Bytes teed, Instant now);
  void NoteTraffic(Bytes moved, Duration over, Instant now);
  // A pause is no rank's doing.
  void NoteResumed(Instant now) { active_at_ = now; }

  Instant output_at() const { return output_at_; }
  Instant active_at() const { return active_at_; }
  // When it last moved data over TCP faster than a logger does.
  Instant traffic_at() const { return traffic_at_; }
  double cpu_share() const { return cpu_share_; }  // of one core, over the last second or so
  // Over a twentieth of a core. A rank that waits for its GPU is busy too.
  bool is_busy() const { return cpu_share_ > 0.05; }
  Instant busy_at() const { return busy_at_; }
  const std::deque<Bytes>& recent_memory() const { return recent_memory_; }

 private:
  Instant output_at_;
  Instant active_at_;
  Instant traffic_at_;
  Instant busy_at_;
  double cpu_share_ = 0;
  std::deque<Bytes> recent_memory_;
  Instant paced_at_;
  RankSample paced_;
  Bytes written_ = 0;
  Bytes teed_ = 0;
};

}  // namespace rankrun
