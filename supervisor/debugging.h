#pragma once

#include "supervisor/nodes/surveyor.h"
#include "supervisor/observe/observer.h"
#include "supervisor/ranks/local_ranks.h"

namespace rankrun {

// Lets the first rank that raises open its post-mortem, holds all the others meanwhile, and gives
// Ctrl-C to whichever debugger is at its prompt.
class Debugging {
 public:
  struct Parts {
    Observer& observer;
    LocalRanks& ranks;
    Surveyor& surveyor;
    Console& console;
  };

  Debugging(EventLoop& loop, Parts parts) : loop_(loop), parts_(parts) {}

  void BeginAttempt();
  // From agent/debugger.py.
  void Take(int64_t python, const AgentMessage& message);
  void Take(const PostMortem& news);
  // For a Ctrl-C at the terminal. It calls `stop`, at once or in a moment, unless a debugger takes
  // it.
  void Interrupt(const std::function<void()>& stop);

 private:
  void Consider(int64_t python, const std::string& error);
  void Close();

  EventLoop& loop_;
  Parts parts_;
  std::optional<RankId> own_;  // this node's rank that is being debugged
  int64_t python_ = 0;
  std::optional<Instant> left_at_;
  bool has_had_one_ = false;
  std::set<int> open_on_;  // nodes, of which two may have been first at once
  Awaiter console_drained_{loop_};
  Awaiter debugger_gone_{loop_};
  Awaiter stacks_told_{loop_};
};

}  // namespace rankrun
