#pragma once

#include <functional>
#include <optional>

#include "base/background.h"
#include "supervisor/logs/rank_logs.h"
#include "supervisor/policy/attempt.h"

namespace rankrun {

// Ends a preflight that has run out of time.
class PreflightTimer {
 public:
  PreflightTimer(EventLoop& loop, Duration timeout, const Attempt& attempt, const RankLogs& logs,
                 std::function<void(Event)> on_event);

  void Postpone(Duration by) { timer_.SetAt(ends_at_ += by); }

 private:
  Instant ends_at_;
  Background background_;
  Timer timer_;
};

}  // namespace rankrun
