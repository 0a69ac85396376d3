#include "signals/startup_guard.h"

#include <unistd.h>

#include <csignal>
#include <system_error>

#include "base/console.h"
#include "base/exit_codes.h"
#include "signals/names.h"

namespace rankrun {

namespace {

constexpr Duration kStuckAfter = 2s;

}  // namespace

StartupGuard::StartupGuard(const std::set<int>& stop_signals) {
  try {
    thread_ = std::thread([this, stop_signals] { FdWatcher(stop_signals); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the keepers will say so
  }
}

StartupGuard::~StartupGuard() {
  {
    const std::lock_guard lock(mutex_);
    is_over_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void StartupGuard::FdWatcher(const std::set<int>& stop_signals) {
  std::unique_lock lock(mutex_);
  for (Duration pause = kStuckAfter; !changed_.wait_for(lock, pause, [&] { return is_over_; });
       pause = 50ms) {
    sigset_t pending;
    sigpending(&pending);
    for (const int signal : stop_signals) {
      if (sigismember(&pending, signal) != 1) continue;
      PrintMessageNow(fmt::format(
          "stopped by {} before any rank started, while waiting for a folder such as --log-dir",
          SignalName(signal)));
      _exit(ExitCodeForSignal(signal));
    }
  }
}

}  // namespace rankrun
