#pragma once

#include <functional>
#include <string>

#include "rendezvous/transport.h"

namespace rankrun {

// Keeps trying to reach the rendezvous, says why it has to, and gives up in time.
class RetryLoop {
 public:
  RetryLoop(EventLoop& loop, const RendezvousSpec& spec, Transport::Listener& listener,
            std::function<void()> attempt, std::function<void()> abandon);

  // Makes the first attempt.
  void Begin(Duration timeout);
  void Retry(const std::string& why);
  void End();

 private:
  void Remind();

  Transport::Listener& listener_;
  std::string place_;
  std::function<void()> abandon_;
  Timer retry_;
  Timer remind_;
  Instant began_;
  Duration timeout_{};
  Duration pause_{};
  std::string why_;
};

}  // namespace rankrun
