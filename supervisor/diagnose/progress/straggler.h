#pragma once

// Finds the ranks that the others keep waiting for. All ranks take equally long over a step,
// so the time that one waits less than its peers is the time that they wait for it. On a GPU, that
// is the time for which its stream runs dry or, if the GPU itself is slow, is not in a collective.

#include "supervisor/model/step.h"

namespace rankrun {

// Sums up what the driver has said of a GPU in the last half minute.
class ClockLog {
 public:
  void Add(const GpuSample& gpu, Instant now);
  GpuClock Lasting() const;

 private:
  std::deque<std::pair<Instant, GpuClock>> samples_;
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

  // The share of the time for which the others wait for it.
  double DelayBy(int rank) const { return delays_.contains(rank) ? delays_.at(rank) : 0; }
  // Whether this node was named, for what its code and data do not explain.
  bool was_node_slow() const { return was_node_slow_; }

 private:
  void Judge(const std::vector<PaceSample>& samples, Duration after, Step& step);

  Instant ask_at_;
  bool was_node_slow_ = false;
  std::set<int> named_;
  Delays delays_;
  Instant delays_at_;
  std::map<int, Duration> delayed_;  // by rank
  std::map<int, ClockLog> clocks_;   // by row
};

}  // namespace rankrun
