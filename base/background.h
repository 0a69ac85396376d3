#pragma once

#include <functional>
#include <future>
#include <list>
#include <memory>
#include <optional>

#include "base/awaiter.h"
#include "base/thread.h"

namespace rankrun {

// Does work that may wait for ever, such as that on a user's files, while the loop goes on.
// Nothing is called back once this is destroyed.
class Background {
 public:
  explicit Background(EventLoop& loop) : loop_(loop), mailbox_(loop) {}

  // `work` gets a thread of its own, and so must own all that it uses. `then` is called from the
  // loop, with nothing if `gives_up` said so first.
  template <typename T>
  void Run(std::function<bool()> gives_up, std::function<T()> work,
           std::function<void(std::optional<T>&)> then) {
    const auto promise = std::make_shared<std::promise<T>>();
    const auto result = std::make_shared<std::future<T>>(promise->get_future());
    const auto task = [this, promise, post = mailbox_.sender(), work = std::move(work)] {
      promise->set_value(work());
      post([this] {
        for (Awaiter& awaiter : awaiters_) awaiter.Prompt();
      });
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
  EventLoop& loop_;
  Mailbox mailbox_;
  std::list<Awaiter> awaiters_;
};

}  // namespace rankrun
