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
  // These two may be called from any thread.
  void Stop();
  void Post(std::function<void()> task);

 private:
  friend class Timer;
  friend class Watch;
  struct Impl;
  std::unique_ptr<Impl> impl_;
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
// destroyed before it is closed. A callback may destroy its own Watch.
class Watch {
 public:
  // Starts out watching for input only.
  Watch(EventLoop& loop, int fd, std::function<void()> on_readable,
        std::function<void()> on_writable = {});
  Watch(const Watch&) = delete;
  ~Watch();

  void WantInput(bool wanted);
  void WantOutput(bool wanted);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace rankrun
