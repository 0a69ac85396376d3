#pragma once

#include <functional>
#include <memory>

#include "base/units.h"

namespace rankrun {

// A single-threaded event loop. It is Asio underneath, whose headers stay in event_loop.cc.
class EventLoop {
 public:
  EventLoop();
  ~EventLoop();

  void Run();
  // Goes to sleep only once it has had nothing to do for that long.
  void RunPolling(Duration after_work);
  // These two may be called from any thread.
  void Stop();
  void Post(std::function<void()> task);

 private:
  friend class Timer;
  friend class FdWatcher;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Lets threads that may outlive this object, and the loop, post to it. What they post once this is
// destroyed, or posted before and has not run, is dropped.
class Mailbox {
 public:
  using Sender = std::function<void(std::function<void()> task)>;

  explicit Mailbox(EventLoop& loop);
  Mailbox(const Mailbox&) = delete;
  ~Mailbox();

  Sender sender() const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// For calling a callback that may destroy its owner.
template <typename Callback>
Callback Copy(const Callback& callback) {
  return callback;
}

// Calls back once per setting. Nothing is called after Cancel or destruction.
class Timer {
 public:
  Timer(EventLoop& loop, std::function<void()> on_expiry);
  Timer(const Timer&) = delete;
  ~Timer();  // NOLINT(bugprone-exception-escape)

  void SetAt(Instant when);
  void SetAfter(Duration delay) { SetAt(Clock::now() + delay); }
  void Cancel();

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// Calls back while a descriptor is ready. It makes the descriptor non-blocking and must be
// destroyed before it is closed. A callback may destroy its own FdWatcher.
class FdWatcher {
 public:
  // Starts out watching for input only.
  FdWatcher(EventLoop& loop, int fd, std::function<void()> on_readable,
            std::function<void()> on_writable = {});
  FdWatcher(const FdWatcher&) = delete;
  ~FdWatcher();

  void WantInput(bool wanted);
  void WantOutput(bool wanted);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace rankrun
