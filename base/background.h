#pragma once

#include <functional>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "base/awaiter.h"
#include "base/thread.h"

namespace rankrun {

// Does work that may wait for ever, such as that on a user's files, while the loop goes on.
// Nothing is called back once this is destroyed.
class Background {
 public:
  explicit Background(EventLoop& loop) : loop_(loop) { link_->owner = this; }
  Background(const Background&) = delete;
  ~Background() {
    const std::lock_guard lock(link_->mutex);
    link_->owner = nullptr;
  }

  // `work` gets a thread of its own, and so must own all that it uses. `then` is called from the
  // loop, with nothing if `gives_up` said so first.
  template <typename T>
  void Run(std::function<bool()> gives_up, std::function<T()> work,
           std::function<void(std::optional<T>&)> then) {
    const auto promise = std::make_shared<std::promise<T>>();
    const auto result = std::make_shared<std::future<T>>(promise->get_future());
    const auto task = [promise, link = link_, work = std::move(work)] {
      promise->set_value(work());
      Wake(link);
    };
    if (!StartThread(task)) task();
    const auto finished = [result] { return result->wait_for(0s) == std::future_status::ready; };
    const auto awaiter = awaiters_.emplace(awaiters_.end(), loop_);
    awaiter->Await([finished, gives_up = std::move(gives_up)] { return finished() || gives_up(); },
                   [this, awaiter, finished, result, then = std::move(then)] {
                     awaiters_.erase(awaiter);
                     std::optional<T> value;
                     if (finished()) value.emplace(result->get());
                     then(value);
                   });
  }

  template <typename T>
  void Run(Duration patience, std::function<T()> work,
           std::function<void(std::optional<T>&)> then) {
    Run<T>([give_up_at = Clock::now() + patience] { return Clock::now() > give_up_at; },
           std::move(work), std::move(then));
  }

  void Cancel() { awaiters_.clear(); }

 private:
  // How a thread that may outlast this object reaches it.
  struct Link {
    std::mutex mutex;
    Background* owner = nullptr;
  };

  static void Wake(const std::shared_ptr<Link>& link) {
    const std::lock_guard lock(link->mutex);
    if (link->owner == nullptr) return;
    link->owner->loop_.Post([link] {
      if (link->owner == nullptr) return;  // it is set on the loop
      for (Awaiter& awaiter : link->owner->awaiters_) awaiter.Prompt();
    });
  }

  EventLoop& loop_;
  std::shared_ptr<Link> link_ = std::make_shared<Link>();
  std::list<Awaiter> awaiters_;
};

}  // namespace rankrun
