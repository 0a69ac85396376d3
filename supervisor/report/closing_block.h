#pragma once

#include <string>

#include "supervisor/report/outcome.h"

namespace rankrun {

// "rank 2 (node7, pid 718784) exited with status 1 after 3 h 12 min".
std::string Headline(const Account& cause);

// The headline, the details, what was cleaned and, last, the rank's own traceback.
std::string ClosingBlock(const std::string& headline, const Account& cause, const Cleanup& cleanup);

// "71 processes, 138 semaphores, 2.1 GiB of shared memory in 5 segments".
std::string Summary(const Cleanup& cleanup);
// The `cleaned` and `left` lines, each after a line break.
std::string CleanupLines(const Cleanup& cleanup);

// What a job that succeeded needs to hear about its leftovers; usually nothing.
std::string LeftoverNotice(const Cleanup& cleanup, Duration linger);

}  // namespace rankrun
