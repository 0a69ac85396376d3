#pragma once

#include <optional>
#include <set>
#include <vector>

#include "supervisor/policy/events.h"
#include "supervisor/policy/root_cause.h"
#include "supervisor/policy/rules.h"

namespace rankrun {

// Decides how one attempt's ranks on this node are brought to an end. Pure: no clock, no I/O.
class Attempt {
 public:
  // A rank that only lost a peer is a victim, and the culprit is given this long to show itself.
  static constexpr Duration kWaitForCulprit = 5s;
  static constexpr Duration kQuietGrace = 2s;

  Attempt(Rules rules, int ranks, Instant now);

  void Step(const Event& event, Instant now, Actions& actions);
  // Sends each signal once, however often it is asked for, and SIGKILL after the grace.
  void Stop(int signal, Instant now, Actions& actions);
  void Force(Instant now, Actions& actions);

  std::optional<Instant> deadline() const;
  bool over() const { return phase_ == Phase::kOver; }
  // During a recycle, only a rank that had to be killed for its memory is a failure.
  std::optional<Cause> failure() const;
  const std::optional<event::RecycleRequested>& recycle() const { return recycle_; }
  const std::vector<RankHistory>& ranks() const { return ranks_; }
  Instant started_at() const { return started_at_; }
  // Whether all ranks exited 0 but left processes that had to be ended.
  bool ended_stragglers() const { return ended_stragglers_; }
  // Whether the grace ran out.
  bool timed_out() const { return timed_out_; }

 private:
  enum class Phase {
    kRunning,
    kCheckpointing,
    kAwaitingCulprit,
    kLingering,
    kStopping,
    kKilling,
    kOver
  };

  void OnRankExited(const event::RankExited& exited, Instant now, Actions& actions);
  void OnCondemned(Cause cause, Instant now, Actions& actions);
  void OnRecycleRequested(event::RecycleRequested request, Instant now, Actions& actions);
  Cause Placed(Cause cause, Instant now) const;
  void OnDeadline(Instant now, Actions& actions);
  void Send(int rank, int signal, Recipients recipients, Instant now, Actions& actions);
  void Enter(Phase phase, std::optional<Instant> deadline);

  Rules rules_;
  Instant started_at_;
  std::vector<RankHistory> ranks_;
  size_t ranks_running_;
  size_t trees_left_;
  Phase phase_ = Phase::kRunning;
  std::optional<Instant> deadline_;
  std::optional<Instant> explain_wait_at_;
  std::vector<int> stop_signals_;
  std::optional<event::RecycleRequested> recycle_;
  bool ended_stragglers_ = false;
  bool timed_out_ = false;
};

}  // namespace rankrun
