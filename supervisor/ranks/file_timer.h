#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/event_loop.h"
#include "base/fd.h"
#include "supervisor/model/failure.h"

namespace rankrun {

// The server of PyTorch's FileTimerClient: workers write timers into a FIFO as JSON lines.
class FileTimer {
 public:
  // Makes the FIFO, and removes it at the end, unless one is there already.
  static Result<std::unique_ptr<FileTimer>> Open(
      EventLoop& loop, const std::string& path, std::function<void(const ExpiredTimer&)> on_expiry);
  ~FileTimer();

  const std::string& path() const { return path_; }
  // The FIFO's path, if it was made here; the caller then removes it.
  std::string Disown() { return std::exchange(made_fifo_, false) ? path_ : ""; }
  void ForgetTimers();
  void Postpone(Duration by);

 private:
  struct Pending {
    Instant at;
    int signal;
  };

  FileTimer(EventLoop& loop, std::string path, Fd fifo, bool made_fifo,
            std::function<void(const ExpiredTimer&)> on_expiry);
  void Read();
  void Register(std::string_view line);
  void FireAndRearm();

  std::string path_;
  Fd fifo_;
  bool made_fifo_;
  std::function<void(const ExpiredTimer&)> on_expiry_;
  FdWatcher watch_;
  Timer timer_;
  std::string partial_line_;
  std::map<std::pair<pid_t, std::string>, Pending> pending_;
};

}  // namespace rankrun
