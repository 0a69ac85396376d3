#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "base/event_loop.h"

namespace rankrun {

// Waits for something that another thread brings about, while the loop goes on.
class Awaiter {
 public:
  explicit Awaiter(EventLoop& loop) : timer_(loop, [this] { Check(); }) {}

  void Await(std::function<bool()> condition, std::function<void()> then) {
    condition_ = std::move(condition);
    then_ = std::move(then);
    pause_ = 50us;
    timer_.SetAfter(0s);
  }

  // Says that the condition may hold by now.
  void Prompt() {
    if (then_) timer_.SetAfter(0s);
  }

 private:
  void Check() {
    if (condition_()) return std::exchange(then_, {})();
    pause_ = std::min<Duration>(2 * pause_, 20ms);
    timer_.SetAfter(pause_);
  }

  Timer timer_;
  std::function<bool()> condition_;
  std::function<void()> then_;
  Duration pause_{};
};

}  // namespace rankrun
