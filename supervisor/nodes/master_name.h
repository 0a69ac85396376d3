#pragma once

#include <functional>
#include <map>
#include <string>

#include "base/background.h"
#include "supervisor/model/events.h"

namespace rankrun {

// Scripts write tcp://$MASTER_ADDR:$MASTER_PORT, which an IPv6 address would break. So each node
// puts a name in its place, if it knows one that leads there.
class MasterNamer {
 public:
  // `endpoint` is the rendezvous' host as given, which may be such a name.
  MasterNamer(EventLoop& loop, std::string endpoint, std::function<void(Event)> pass_on)
      : endpoint_(std::move(endpoint)), pass_on_(std::move(pass_on)), lookup_(loop) {}

  // Passes it on, unless a later update comes while a name is being looked up.
  void Take(event::PlanUpdated update);
  void DropWaitingUpdate() { waiting_.reset(); }

 private:
  std::string endpoint_;
  std::function<void(Event)> pass_on_;
  Background lookup_;
  bool is_looking_ = false;
  std::optional<event::PlanUpdated> waiting_;
  std::map<std::string, std::string> names_;  // by address
};

}  // namespace rankrun
