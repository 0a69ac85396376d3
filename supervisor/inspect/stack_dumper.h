#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/background.h"
#include "supervisor/inspect/monitor.h"
#include "supervisor/keeper/keeper_pool.h"

namespace rankrun {

// Two of the reasons why a rank has no stack.
inline constexpr const char* kStopped = "it is stopped";
inline constexpr const char* kStuckInKernel =
    "it is stuck in the kernel, as on a dead disk or driver";

// Gets the stacks of this node's running ranks through python/sitecustomize.py. That writes "PID
// FD" to the rank's stack file, and has faulthandler add the stack there on SIGURG, which does
// nothing to a process that has no handler for it.
class StackDumper {
 public:
  using Then = std::function<void(const std::vector<RankStack>&)>;

  StackDumper(EventLoop& loop, const Job& job, const KeeperPool& keepers, Monitor& monitor,
              std::function<std::string(int)> stack_file_of)
      : job_(job),
        keepers_(keepers),
        monitor_(monitor),
        stack_file_of_(std::move(stack_file_of)),
        background_(loop) {}

  void Dump(Then then);

 private:
  const Job& job_;
  const KeeperPool& keepers_;
  Monitor& monitor_;
  std::function<std::string(int)> stack_file_of_;
  Background background_;
  std::vector<Then> waiting_;
};

// Reads the innermost frame's line from its file.
void AddSource(std::vector<Frame>& frames);

}  // namespace rankrun
