#pragma once

#include <optional>
#include <string>

#include "supervisor/policy/attempt.h"

namespace rankrun {

// How the job ended.
struct Verdict {
  int exit_code = 0;
  std::optional<Cause> cause;
};

// Decides when attempts start and when the job is over. Pure: no clock, no I/O.
class Job {
 public:
  // An attempt shorter than this failed quickly, and a run of those is slowed down.
  static constexpr Duration kQuickFailure = 10s;
  static constexpr Duration kFirstBackoff = 250ms;
  static constexpr Duration kLongestBackoff = 15s;
  // How many recycles in a row may come within --recycle-min-uptime: a few if they look futile,
  // since the memory came at one go or no rank took the signal, and otherwise more.
  static constexpr int kMostFutileRecycles = 3;
  static constexpr int kMostEarlyRecycles = 10;

  Job(Rules rules, int ranks) : rules_(std::move(rules)), ranks_(ranks) {}

  Actions Start(Instant now);
  Actions Step(const Event& event, Instant now);

  // When to deliver DeadlineReached.
  std::optional<Instant> deadline() const;
  // The latest attempt. There is one from Start on.
  const Attempt& attempt() const { return attempt_.value(); }
  // Whether a restart is to follow the attempt that is being cleaned up.
  bool expects_restart() const;
  int attempts() const { return attempts_; }
  int recycles() const { return recycles_; }
  int restarts() const { return restarts_; }
  const Verdict& verdict() const { return verdict_; }

 private:
  enum class Phase { kAttempt, kCleaning, kBackoff, kOver };

  void StartAttempt(Instant now, Actions& actions);
  void OnStopRequested(int signal, Instant now, Actions& actions);
  void OnCleanupFinished(const std::string& obstacle, Instant now, Actions& actions);
  void Recycle(const std::string& obstacle, Instant now, Actions& actions);
  void Finish(std::optional<Cause> cause, Actions& actions);
  bool WouldRetry(const Cause& cause) const;
  Duration NextBackoff(Instant now);

  Rules rules_;
  int ranks_;
  Phase phase_ = Phase::kAttempt;
  std::optional<Attempt> attempt_;
  int attempts_ = 0;
  int restarts_ = 0;
  int quick_failures_ = 0;
  int recycles_ = 0;
  int early_recycles_ = 0;
  int futile_recycles_ = 0;
  Instant first_started_at_;
  Instant restart_at_;
  std::optional<Cause> interruption_;
  int interrupts_ = 0;
  Verdict verdict_;
};

}  // namespace rankrun
