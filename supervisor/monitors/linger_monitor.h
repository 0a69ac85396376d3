#pragma once

#include <functional>
#include <memory>

#include "base/background.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/policy/attempt.h"

namespace rankrun {

// Once all ranks have exited 0, tells the policy of helpers that are still writing or sending.
class LingerMonitor {
 public:
  LingerMonitor(EventLoop& loop, Duration linger, const KeeperPool& keepers,
                std::function<void(Event)> on_event);

  // Call after each step of the policy.
  void Follow(const Attempt& attempt);

 private:
  struct Watch;

  void Sample();

  Duration period_;
  const KeeperPool& keepers_;
  std::function<void(Event)> on_event_;
  int slots_ = 0;
  std::shared_ptr<Watch> watch_;  // while helpers linger; one sample at a time uses it
  Timer next_sample_;
  Background background_;
};

}  // namespace rankrun
