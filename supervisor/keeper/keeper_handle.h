#pragma once

#include <memory>

#include "base/fd.h"
#include "host/process/process.h"
#include "supervisor/keeper/channel.h"

namespace rankrun {

// Lets another thread give a keeper an order and wait for it, without a detour through the loop.
struct KeeperHandle {
  ProcessId id;
  std::weak_ptr<const Channel> channel;

  // The tree stands still until the result is closed. That is empty if the keeper does not answer.
  Fd Freeze() const;
  bool SignalMainThread(pid_t pid, int signal) const;

 private:
  Fd Ask(KeeperMessage order, const Json& body) const;
};

}  // namespace rankrun
