#pragma once

#include "supervisor/model/memory.h"
#include "supervisor/model/python_process.h"

namespace rankrun {

// Memory use over time, in bounded space: old samples are merged, keeping their lowest and
// highest. It judges by the lows, so that a sawtooth or staircase that climbs is a leak, while
// spikes and a warm-up that levels off are not.
class History {
 public:
  static constexpr size_t kMostSpans = 768;

  void Add(Instant at, const Usage& usage);
  // Takes use to have changed evenly since the last sample.
  void AddAfterGap(Instant at, const Usage& usage);

  // What came before the steps began is start-up, and is forgotten.
  void Follow(const Startup& startup);
  bool is_starting_up() const { return startup_.uses_torch && !startup_.steps_began_at(); }
  // A floor that has risen steadily through a third of the room that it had under `limit`, and
  // is now close to it.
  std::optional<Leak> FindLeak(Bytes limit) const;
  std::optional<Trend> FindTrend(Duration over) const;
  // Of the latest growth that matters, or else of all there is. Nothing if the floor is flat.
  std::optional<Trend> RecentTrend() const;
  Onset OnsetOfUse() const;
  // In bytes a second, if the floor has moved noticeably over the later half of all there is.
  std::optional<double> SteadyRate() const;

  Bytes peak() const { return peak_; }
  size_t size() const { return spans_.size(); }

 private:
  struct Span {
    Instant start;
    Instant low_at;
    Usage low;
    Bytes high = 0;

    void Absorb(const Span& later);
  };

  std::optional<Span> Summarise(Instant from, Instant to) const;
  std::optional<Leak> LeakOver(Duration window, Bytes limit) const;

  std::vector<Span> spans_;
  Instant latest_;
  Usage last_;
  Bytes peak_ = 0;
  Startup startup_;
};

// Lets a forecast be said once, and again only if the leak has become much faster.
class ForecastGate {
 public:
  // Whether it is time to look again, which is the less often the longer the attempt has run.
  bool Due(Instant now, Duration age);
  bool Admits(const Leak& leak);

 private:
  Instant looked_at_;
  double said_rate_ = 0;
};

}  // namespace rankrun
