#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "base/awaiter.h"
#include "base/thread.h"

namespace rankrun {

// Does `work`, which may wait for ever, on a thread of its own; so it must own all that it uses.
// `then` is called from the loop, with nothing if the work has not finished within `patience`.
template <typename T>
void InBackground(Awaiter& awaiter, Duration patience, std::function<T()> work,
                  std::function<void(const std::optional<T>&)> then) {
  const auto promise = std::make_shared<std::promise<T>>();
  const std::shared_future<T> result = promise->get_future();
  const auto task = [promise, work = std::move(work)] { promise->set_value(work()); };
  if (!StartThread(task)) task();
  const auto finished = [result] { return result.wait_for(0s) == std::future_status::ready; };
  awaiter.Await(
      [finished, give_up_at = Clock::now() + patience] {
        return finished() || Clock::now() > give_up_at;
      },
      [finished, result, then = std::move(then)] {
        std::optional<T> value;
        if (finished()) value = result.get();
        then(value);
      });
}

}  // namespace rankrun
