#pragma once

#include <list>

#include "base/event_loop.h"
#include "base/fd.h"
#include "supervisor/model/saves.h"

namespace rankrun {

// The launcher's end of in_rank/journal/saves.c. No process of the job changes anything under
// --checkpoint-dir until this has answered.
class SaveGate {
 public:
  struct Handlers {
    std::function<GateAnswer(const FileEvent& change, Duration waited)> ask;
    std::function<void(const FileEvent&)> note;
  };

  SaveGate(EventLoop& loop, Handlers handlers) : loop_(loop), handlers_(std::move(handlers)) {}

  Status Listen(const std::string& name);
  void Poll();
  // Fills in what has become of those, and then polls.
  Writers Poll(Writers watched);
  // Some call has been let through, and has not returned yet.
  bool is_changing() const;

 private:
  struct Call {
    Fd socket;
    std::unique_ptr<FdWatcher> watcher;
    pid_t pid = 0;
    std::optional<FileEvent> question;
    Instant asked_at;
    bool is_held = false;
    bool is_granted = false;
  };

  // Returns whether the call goes on.
  bool Serve(Call& call);

  EventLoop& loop_;
  Handlers handlers_;
  Fd listener_;
  std::optional<FdWatcher> accepting_;
  Timer accept_again_{loop_, [this] { accepting_->WantInput(true); }};
  std::list<Call> calls_;  // in the order of their coming, which is each thread's own order
};

}  // namespace rankrun
