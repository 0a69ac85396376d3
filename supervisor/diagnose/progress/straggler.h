#pragma once

// Finds the ranks that the others keep waiting for. All ranks take equally long over a step,
// so the time that one waits less than its peers is the time that they wait for it.

#include "supervisor/model/step.h"

namespace rankrun {

// Tells which of the driver's reasons for throttling have held for most of half a minute.
class ThrottleLog {
 public:
  void Add(int64_t reasons, Instant now);
  int64_t Lasting() const;

 private:
  std::deque<std::pair<Instant, int64_t>> samples_;
};

// Those that stand out from the noise, over the last slice or three.
Delays MeasureDelays(const std::vector<PaceSample>& samples);
// The costliest first.
std::vector<Straggler> FindStragglers(const std::vector<PaceSample>& samples);

// The first node compares the pace of all ranks, and tells the others what it finds.
class PaceWatch {
 public:
  void Next(const NodeSnapshot& node, Instant now, Step& step);

  std::vector<PaceSample> Sample(const NodeSnapshot& node, Instant now) const;
  std::optional<RankPace> PaceOf(const Rank& rank, const NodeSnapshot& node, Instant now) const;
  std::vector<RankPace> Paces(const NodeSnapshot& node, Instant now) const;

 private:
  void Judge(const std::vector<PaceSample>& samples, Duration after, Step& step);

  Instant ask_at_;
  std::set<int> named_;
  Delays delays_;
  Instant delays_at_;
  std::map<int, Duration> delayed_;        // by rank
  std::map<int, ThrottleLog> throttling_;  // by row
};

}  // namespace rankrun
