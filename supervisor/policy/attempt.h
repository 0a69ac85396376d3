#pragma once

#include "supervisor/model/events.h"
#include "supervisor/model/rules.h"

namespace rankrun {

// Decides how one attempt's ranks on this node are brought to an end. Pure: no clock, no I/O.
class Attempt {
 public:
  // A rank that only lost a peer is a victim, and the culprit is given this long to show itself.
  static constexpr Duration kWaitForCulprit = 5s;
  static constexpr Duration kQuietGrace = 2s;

  struct Place {
    std::string host;
    Placement placement;
    int ranks = 1;
  };

  Attempt(Rules rules, const Place& place, Instant now);

  void Step(const Event& event, Instant now, Actions& actions);
  // Sends each signal once, however often it is asked for, and SIGKILL after the grace.
  void Stop(int signal, Instant now, Actions& actions);
  void Force(Instant now, Actions& actions);
  // Ends the ranks for a recycle, unless they are ending already.
  void Checkpoint(Cause recycle, Instant now, Actions& actions);

  std::optional<Instant> deadline() const;
  bool over() const { return phase_ == Phase::kOver; }
  bool is_steady() const { return phase_ == Phase::kRunning; }
  bool is_undisturbed() const { return !is_stopping() && !recycle_; }
  bool is_stopping() const { return phase_ >= Phase::kStopping; }
  bool is_stop_held() const { return held_until_.has_value(); }
  bool is_lingering() const { return phase_ == Phase::kLingering; }
  bool is_forced() const { return phase_ >= Phase::kKilling; }
  // Whether every rank exited 0 without being asked to.
  bool succeeded() const { return succeeded_; }
  // During a recycle, only a rank that had to be killed for its memory is a failure.
  std::optional<Cause> failure() const;
  // The first rank that exited 0 by itself, as a cause.
  std::optional<Cause> first_finished() const;
  // Whether the rank that failed was a warm one, and had not trained.
  bool died_warm() const;
  const std::optional<Cause>& recycle() const { return recycle_; }
  const std::vector<RankHistory>& ranks() const { return ranks_; }
  Instant started_at() const { return started_at_; }
  // Whether all ranks exited 0 but left processes that had to be ended.
  bool ended_lingering() const { return ended_lingering_; }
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
  void OnTrouble(const event::Trouble& trouble, Instant now, Actions& actions);
  void OnDeadline(Instant now, Actions& actions);
  bool WaitsForHelpers(Instant now, Actions& actions);
  void OnSavesChanged(const event::SavesChanged& changed, Instant now, Actions& actions);
  bool WaitsForReplacement(Instant now, Actions& actions);
  void ReleaseStop(Instant now, Actions& actions);
  void SendStop(int signal, Instant now, Actions& actions);
  void Send(int rank, int signal, Recipients recipients, Instant now, Actions& actions);
  void Enter(Phase phase, std::optional<Instant> deadline);

  Rules rules_;
  std::string host_;
  Instant started_at_;
  std::vector<RankHistory> ranks_;
  size_t ranks_running_;
  size_t trees_left_;
  Phase phase_ = Phase::kRunning;
  std::optional<Instant> deadline_;
  std::optional<Instant> explain_wait_at_;
  std::optional<Instant> held_until_;  // the stop signals wait for a save
  Instant stop_began_at_;
  bool is_replacing_save_ = false;
  bool said_save_holds_stop_ = false;
  bool said_save_outlasts_grace_ = false;
  std::vector<int> stop_signals_;
  std::optional<Cause> recycle_;
  std::optional<Cause> stop_cause_;           // a hang, or what else no rank's end would show
  std::vector<std::string> helpers_at_work_;  // since the last deadline
  bool said_helpers_work_ = false;
  bool succeeded_ = false;
  bool ended_lingering_ = false;
  bool timed_out_ = false;
};

}  // namespace rankrun
