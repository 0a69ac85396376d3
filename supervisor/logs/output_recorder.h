#pragma once

#include <map>

#include "base/event_loop.h"
#include "supervisor/history/recorder.h"
#include "supervisor/logs/output_rings.h"

namespace rankrun {

// Moves what the ranks print from their rings into the history, on the history's thread. So no rank
// ever waits for it: one that prints faster than it can follow leaves a gap.
class OutputRecorder {
 public:
  // By pid, for the processes of the ranks that a command has started.
  using InnerRanks = std::map<pid_t, int>;

  OutputRecorder(EventLoop& loop, std::shared_ptr<const OutputRings> rings, int slots,
                 Recorder& recorder, std::function<InnerRanks()> inner_ranks);

  void BeginAttempt(int number, int first_rank, int nodes);
  // Once its processes are gone.
  void EndAttempt();

 private:
  class Collector;
  struct Order {
    int attempt = 0;
    int first_rank = 0;
    int nodes = 1;
    std::vector<uint64_t> counts;  // by slot
    InnerRanks inner_ranks;
    bool is_last = false;
  };

  void Poll();

  std::shared_ptr<const OutputRings> rings_;
  Recorder& recorder_;
  std::function<InnerRanks()> inner_ranks_;
  std::shared_ptr<Collector> collector_;
  Order order_;
  Timer poll_;
};

}  // namespace rankrun
