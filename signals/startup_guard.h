#pragma once

#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>

namespace rankrun {

// For the time in which stop signals are blocked, no rank has started and no loop reads them yet.
// If a disk holds the caller up then, a stop signal still ends the process.
class StartupGuard {
 public:
  explicit StartupGuard(const std::set<int>& stop_signals);
  StartupGuard(const StartupGuard&) = delete;
  ~StartupGuard();

 private:
  void FdWatcher(const std::set<int>& stop_signals);

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_over_ = false;
  std::thread thread_;
};

}  // namespace rankrun
