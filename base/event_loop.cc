#include "base/event_loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <mutex>
#include <thread>
#include <utility>

#include "base/fd.h"

namespace rankrun {

namespace asio = boost::asio;

struct EventLoop::Impl {
  asio::io_context context{1};
};

EventLoop::EventLoop() : impl_(std::make_unique<Impl>()) {}

EventLoop::~EventLoop() = default;

void EventLoop::Run() {
  const auto keep_running = asio::make_work_guard(impl_->context);
  impl_->context.run();
  impl_->context.restart();
}

void EventLoop::RunPolling(Duration after_work) {
  asio::io_context& context = impl_->context;
  const auto keep_running = asio::make_work_guard(context);
  while (context.run_one() > 0) {
    for (Instant until = Clock::now() + after_work; Clock::now() < until;) {
      if (context.poll() > 0) until = Clock::now() + after_work;
      std::this_thread::yield();
    }
  }
  context.restart();
}

void EventLoop::Stop() { impl_->context.stop(); }

void EventLoop::Post(std::function<void()> task) { asio::post(impl_->context, std::move(task)); }

struct Mailbox::Impl {
  std::mutex mutex;
  EventLoop* loop = nullptr;  // changed only on the loop, which therefore reads it unlocked
};

Mailbox::Mailbox(EventLoop& loop) : impl_(std::make_shared<Impl>()) { impl_->loop = &loop; }

Mailbox::~Mailbox() {
  const std::lock_guard lock(impl_->mutex);
  impl_->loop = nullptr;
}

Mailbox::Sender Mailbox::sender() const {
  return [impl = impl_](std::function<void()> task) {
    const std::lock_guard lock(impl->mutex);
    if (impl->loop == nullptr) return;
    impl->loop->Post([impl, task = std::move(task)] {
      if (impl->loop != nullptr) task();
    });
  };
}

struct Timer::Impl {
  Impl(asio::io_context& context, std::function<void()> callback)
      : timer(context), on_expiry(std::move(callback)) {}

  asio::steady_timer timer;
  std::function<void()> on_expiry;
  uint64_t setting = 0;  // Asio cannot cancel a wait that has already been queued to run
};

Timer::Timer(EventLoop& loop, std::function<void()> on_expiry)
    : impl_(std::make_shared<Impl>(loop.impl_->context, std::move(on_expiry))) {}

// NOLINTNEXTLINE(bugprone-exception-escape): cancelling a timer cannot fail
Timer::~Timer() { Cancel(); }

void Timer::SetAt(Instant when) {
  impl_->timer.expires_at(when);
  impl_->timer.async_wait([impl = impl_, setting = ++impl_->setting](boost::system::error_code) {
    if (impl->setting == setting) impl->on_expiry();
  });
}

void Timer::Cancel() {
  ++impl_->setting;
  impl_->timer.cancel();
}

struct FdWatcher::Impl : std::enable_shared_from_this<Impl> {
  struct Direction {
    asio::posix::descriptor_base::wait_type type;
    std::function<void()> callback;
    bool wanted = false;
    bool waiting = false;
  };

  Impl(asio::io_context& context, int fd) : descriptor(context, fd) {}

  void Want(Direction& direction, bool wanted) {
    direction.wanted = wanted;
    if (!wanted || direction.waiting) return;
    direction.waiting = true;
    descriptor.async_wait(direction.type,
                          [self = shared_from_this(), &direction](boost::system::error_code) {
                            direction.waiting = false;
                            if (direction.wanted) direction.callback();
                            self->Want(direction, direction.wanted);
                          });
  }

  asio::posix::stream_descriptor descriptor;
  Direction input{asio::posix::descriptor_base::wait_read};
  Direction output{asio::posix::descriptor_base::wait_write};
};

FdWatcher::FdWatcher(EventLoop& loop, int fd, std::function<void()> on_readable,
                     std::function<void()> on_writable)
    : impl_(std::make_shared<Impl>(loop.impl_->context, fd)) {
  SetNonBlocking(fd);
  impl_->input.callback = std::move(on_readable);
  impl_->output.callback = std::move(on_writable);
  WantInput(true);
}

FdWatcher::~FdWatcher() {
  impl_->input.wanted = impl_->output.wanted = false;
  impl_->descriptor.release();
}

void FdWatcher::WantInput(bool wanted) { impl_->Want(impl_->input, wanted); }

void FdWatcher::WantOutput(bool wanted) { impl_->Want(impl_->output, wanted); }

}  // namespace rankrun
