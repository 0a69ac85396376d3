#include "base/thread.h"

#include <ctime>
#include <system_error>
#include <thread>

namespace rankrun {

Status StartThread(std::function<void()> work) {
  try {
    std::thread(std::move(work)).detach();
  } catch (const std::system_error& error) {
    return Fail("cannot start a thread: {}; see ulimit -u", error.what());
  }
  return kOk;
}

Duration ThreadCpuTime() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

}  // namespace rankrun
