#include "rendezvous/retry_loop.h"

#include <algorithm>

#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {
namespace {

constexpr Duration kFirstPause = 5ms;
constexpr Duration kLongestPause = 500ms;
constexpr Duration kQuiet = 2s;

}  // namespace

RetryLoop::RetryLoop(EventLoop& loop, const RendezvousSpec& spec, Transport::Listener& listener,
                     std::function<void()> attempt, std::function<void()> abandon)
    : listener_(listener),
      place_(spec.backend == Backend::kFile
                 ? "the host named in " + Printable(spec.host)
                 : (spec.backend == Backend::kEtcd     ? "etcd at "
                    : spec.backend == Backend::kStatic ? "node rank 0 at "
                                                       : "the rendezvous at ") +
                       FormatEndpoint(spec.host, spec.port)),
      abandon_(std::move(abandon)),
      retry_(loop, std::move(attempt)),
      remind_(loop, [this] { Remind(); }) {}

void RetryLoop::Begin(Duration timeout) {
  began_ = Clock::now();
  timeout_ = timeout;
  pause_ = kFirstPause;
  why_ = "it does not answer";
  retry_.SetAfter(0s);
  remind_.SetAfter(std::min(kQuiet, timeout));
}

void RetryLoop::Retry(const std::string& why) {
  why_ = why;
  retry_.SetAfter(pause_);
  pause_ = std::min(pause_ * 3 / 2, kLongestPause);
}

void RetryLoop::End() {
  retry_.Cancel();
  remind_.Cancel();
}

void RetryLoop::Remind() {
  const Duration left = began_ + timeout_ - Clock::now();
  if (left > 0s) {
    remind_.SetAfter(std::min<Duration>(left, 1min));
    return listener_.OnNotice(
        fmt::format("waiting for {}: {}; {} left", place_, why_, FormatDuration(left)));
  }
  End();
  abandon_();
  listener_.OnFailed(
      Fail("gave up on {} after {}: {}; check the address and that it is running, "
           "or raise --rdzv-conf join_timeout",
           place_, FormatDuration(timeout_), why_));
}

}  // namespace rankrun
