#pragma once

#include <functional>
#include <string>

#include "base/background.h"
#include "host/net/dialer.h"
#include "rendezvous/transport.h"

namespace rankrun {

// What a c10d host remembers, for join_timeout, of a job that it handed over. Restarted while cut
// off from that job, it would otherwise begin a second one.
class HandoverNote {
 public:
  enum class OldJob { kNone, kRunning };

  HandoverNote(EventLoop& loop, const RendezvousSpec& spec)
      : spec_(spec), background_(loop), dialer_(loop) {}

  void Write(const Address& successor, const std::function<void()>& then);
  // An error says that the job cannot be reached, and so may still run.
  void FindOldJob(const std::function<void(const Result<OldJob>&)>& then);
  void Cancel();

 private:
  void Ask(const Address& successor, const std::string& path,
           const std::function<void(const Result<OldJob>&)>& then);

  const RendezvousSpec& spec_;
  Background background_;
  Dialer dialer_;
};

}  // namespace rankrun
