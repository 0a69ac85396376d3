#pragma once

#include "supervisor/model/job_spec.h"
#include "supervisor/model/step.h"

namespace rankrun {

// A rank that has raised an exception has failed, even while it cannot finish exiting. An exit
// handler that is at work is spared, and so is one that only computes, though not for ever.
class StuckExitWatch {
 public:
  explicit StuckExitWatch(Duration grace) : grace_(grace) {}

  // Returns the end of the attempt, once that is due.
  std::optional<event::Trouble> Next(const NodeSnapshot& node, Instant now, Step& step);

 private:
  Duration grace_;
  std::set<int64_t> noticed_;  // Pythons
  std::map<int64_t, bool>
      due_;  // those whose stack is being taken, and whether they are to be ended
};

// Tells of a rank that runs on long after its peers.
class LastRankWatch {
 public:
  explicit LastRankWatch(Duration hang_timeout);

  void Next(const NodeSnapshot& node, Instant now, Step& step);

 private:
  Duration patience_;
  std::optional<Instant> ask_at_;
};

}  // namespace rankrun
