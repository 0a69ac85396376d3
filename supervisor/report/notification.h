#pragma once

// What the command of --notify is told, and how often.

#include "host/environment.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

struct Notification {
  std::string event;  // finished, failed, stopped, restarted or stalled
  std::string block;
  std::optional<Account> cause;
  std::optional<int> exit_code;  // of a job that has ended
  int attempt = 0;
  std::string last_save;
};

// Beside rankrun's own. `skipped` counts those that the limit has held back since the last.
Environment VariablesOf(const Notification& news, const JobSpec& spec, const std::string& host,
                        int skipped);

// A few at once, and then one at a time.
class NotificationLimit {
 public:
  static constexpr int kBurst = 5;
  static constexpr Duration kInterval = 10min;

  bool Admits(Instant now);

 private:
  Instant paid_off_at_;
};

}  // namespace rankrun
