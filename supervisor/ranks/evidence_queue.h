#pragma once

#include <deque>
#include <functional>
#include <map>

#include "base/background.h"
#include "supervisor/ranks/evidence.h"

namespace rankrun {

// Passes the keepers' news on in order, and holds that of a failed rank until its files are read.
class EvidenceQueue {
 public:
  struct Handlers {
    std::function<EvidenceFiles(int local_rank)> files_of;
    std::function<void(Event event, bool has_error_file)> ready;
  };

  EvidenceQueue(EventLoop& loop, Handlers handlers)
      : background_(loop), handlers_(std::move(handlers)) {}

  void BeginAttempt() { is_disk_stuck_ = false; }
  void Add(Event event);

 private:
  void PassOn();

  Background background_;
  Handlers handlers_;
  std::deque<Event> events_;
  std::map<int, pid_t> leaders_;
  bool is_disk_stuck_ = false;
};

}  // namespace rankrun
