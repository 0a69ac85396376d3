#pragma once

#include <deque>
#include <functional>

#include "base/background.h"
#include "supervisor/ranks/evidence.h"

namespace rankrun {

// Passes the keepers' news on in order, and holds that of a failed rank until all is known of it.
class EvidenceQueue {
 public:
  struct Handlers {
    // Adds what the agents know, and then calls back.
    std::function<void(event::RankExited, std::function<void(event::RankExited)>)> ask_agents;
    std::function<EvidenceFiles(int local_rank)> files_of;
    std::function<void(Event event, bool has_error_file)> ready;
  };

  EvidenceQueue(EventLoop& loop, Handlers handlers)
      : background_(loop), handlers_(std::move(handlers)) {}

  void BeginAttempt() { is_disk_stuck_ = false; }
  void Add(Event event);

 private:
  void PassOn();
  void ReadFiles(const event::RankExited& exited);
  void Finish(event::RankExited exited, bool has_error_file);

  Background background_;
  Handlers handlers_;
  std::deque<Event> events_;
  bool is_disk_stuck_ = false;
};

}  // namespace rankrun
