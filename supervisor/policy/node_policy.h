#pragma once

#include <optional>
#include <string>

#include "supervisor/model/plan.h"
#include "supervisor/policy/attempt.h"

namespace rankrun {

// One node's part in a job: it does what the coordinator's plan says, and reports how that goes.
// Pure: no clock, no I/O.
class NodePolicy {
 public:
  // A node that was told to stop waits for the job's verdict, but only this long past its grace,
  // or without a sign that it was heard.
  static constexpr Duration kPatienceWithVerdict = 2s;

  NodePolicy(Rules rules, const Quorum& quorum, NodeInfo info);

  Actions Step(const Event& event, Instant now);

  // When to deliver DeadlineReached.
  std::optional<Instant> deadline() const;
  // The latest attempt on this node, if it has had one, and its place in that.
  const std::optional<Attempt>& attempt() const { return attempt_; }
  const Placement& placement() const { return placement_; }
  bool is_preflight() const { return is_preflight_; }
  bool has_ranks_running() const { return phase_ == Phase::kAttempt; }
  // Whether another attempt is likely to follow the one that is being cleaned up.
  bool expects_restart() const;
  const NodeState& state() const { return state_; }
  const Plan& plan() const { return plan_; }
  const Verdict& verdict() const { return verdict_; }
  // Empty while the ranks have those that rankrun was given.
  const std::vector<GpuSeat>& gpus() const { return gpus_; }
  // Whether it is this node that tells the world what becomes of the job.
  bool speaks_for_job() const;

 private:
  enum class Phase { kWaiting, kAttempt, kCleaning, kOver };

  void OnPlanUpdate(const event::PlanUpdated& update, Actions& actions);
  void OnStopRequested(int signal, Instant now, Actions& actions);
  void OnCleanupFinished(const event::CleanupFinished& cleaned, Instant now);
  void OnOrder(Order order);
  void Obey(Instant now, Actions& actions);
  void Observe(const Event& event, Actions& actions);
  void Await(Instant now, Actions& actions);
  void TakePlacement(Instant now, Actions& actions);
  void Finish(Verdict verdict, Actions& actions);
  Verdict OwnVerdict() const;

  Rules rules_;
  Quorum quorum_;
  Phase phase_ = Phase::kWaiting;
  NodeState state_;
  std::optional<NodeState> posted_;
  Plan plan_;
  NodeStatus status_;
  std::optional<Attempt> attempt_;
  Placement placement_;
  std::vector<GpuSeat> gpus_;
  bool is_preflight_ = false;
  std::optional<Instant> first_started_at_;
  int prepared_round_ = 0;
  int announced_round_ = 0;
  std::optional<event::Disconnected> disconnected_;
  std::string error_;
  int interrupts_ = 0;
  Instant grace_ends_at_;
  std::optional<Instant> idle_since_;  // after it was told to stop
  std::optional<Instant> leave_at_;
  Verdict verdict_;
};

}  // namespace rankrun
