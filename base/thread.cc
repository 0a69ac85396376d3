#include "base/thread.h"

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

}  // namespace rankrun
