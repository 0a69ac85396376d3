#pragma once

#include "supervisor/report/wording/wording.h"

namespace rankrun {

// Follows the failures of a job's attempts, so that one which repeats is told in full only once,
// and earlier ones are not lost behind later ones.
class Repeats {
 public:
  // For an attempt that is followed by another. `action` says how.
  Account ForRestart(Account cause, int attempt, const std::string& action);
  Account ForVerdict(Account cause) const;
  // A line for each kind of failure so far, but for that of `told`.
  std::vector<Detail> DescribeEarlier(const Account* told = nullptr) const;
  std::optional<Account> first() const;

 private:
  struct Failure {
    Account cause;
    int attempt = 0;
    std::string fingerprint;
    std::string action;  // after the last of them
    int times = 1;
  };

  std::vector<Failure> kinds_;  // the first one, and the latest others
  std::string latest_;
  int latest_since_ = 0;
  int times_ = 0;
};

}  // namespace rankrun
