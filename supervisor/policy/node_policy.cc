#include "supervisor/policy/node_policy.h"

#include "base/exit_codes.h"
#include "base/result.h"
#include "supervisor/policy/fitness.h"
#include "supervisor/policy/next_step.h"

namespace rankrun {
namespace {

// Only the coordinator knows whether the attempt has made progress.
bool MayRestart(const Rules& rules, const Counters& counters) {
  return (rules.is_unattended ? 0 : counters.restarts) < rules.max_restarts;
}

}  // namespace

NodePolicy::NodePolicy(Rules rules, const Quorum& quorum, NodeInfo info)
    : rules_(std::move(rules)), quorum_(quorum), state_{.info = std::move(info)} {}

std::optional<Instant> NodePolicy::deadline() const {
  if (phase_ == Phase::kAttempt) return attempt_->deadline();
  return phase_ == Phase::kWaiting ? leave_at_ : std::nullopt;
}

Actions NodePolicy::Step(const Event& event, Instant now) {
  Actions actions;
  if (phase_ == Phase::kOver) return actions;
  std::visit(
      Overloaded{
          [&](const event::Joined& joined) {
            state_.info.location = joined.location;
            posted_.reset();
          },
          [&](const event::PlanUpdated& update) { OnPlanUpdate(update, actions); },
          [&](const event::Disconnected& disconnected) { disconnected_ = disconnected; },
          [&](const event::RendezvousFailed& failed) { error_ = failed.message; },
          [&](const event::StoreReady& ready) {
            state_.store_round = prepared_round_;
            state_.store_port = ready.port;
            state_.store_error = ready.error;
          },
          [&](const event::StopRequested& stop) { OnStopRequested(stop.signal, now, actions); },
          [&](const event::CleanupFinished& cleaned) { OnCleanupFinished(cleaned, now); },
          [&](const event::Ordered& ordered) { OnOrder(ordered.order); },
          [&](const event::BlockageCleared&) { state_.cleared_round = announced_round_; },
          [&](const event::SavesChanged& changed) {
            state_.saves = changed.saves;
            state_.save_progress = changed.progress;
            if (phase_ == Phase::kAttempt) attempt_->Step(event, now, actions);
          },
          [&](const auto& /*of_the_attempt*/) {
            if (phase_ == Phase::kAttempt) attempt_->Step(event, now, actions);
          },
      },
      event);
  if (phase_ == Phase::kAttempt) {
    Obey(now, actions);
    Observe(event, actions);
  }
  if (phase_ == Phase::kWaiting) Await(now, actions);
  // First, so that the other nodes hear of a failure while this one signals its ranks.
  if (state_ != posted_ && !disconnected_)
    actions.insert(actions.begin(), action::Post{*(posted_ = state_)});
  return actions;
}

void NodePolicy::OnPlanUpdate(const event::PlanUpdated& update, Actions& actions) {
  if (disconnected_) return;
  if (update.plan.waiting != plan_.waiting && !update.plan.waiting.empty() &&
      update.status.refusal.empty()) {
    actions.emplace_back(action::PrintMessage{update.plan.waiting});
  }
  if (update.status.is_spare && !status_.is_spare) {
    actions.emplace_back(action::PrintMessage{fmt::format(
        "the job has its {} nodes, so this one waits as a spare until it is needed", quorum_.max)});
  }
  if (!update.status.exclusion.empty() && status_.exclusion.empty() &&
      update.plan.phase != Plan::Phase::kOver) {
    actions.emplace_back(
        action::PrintMessage{fmt::format("this node runs no rank of the job again, as {}; its "
                                         "launcher waits for the job's end, and may be stopped",
                                         update.status.exclusion)});
  }
  if (!update.status.exclusion.empty()) state_.exclusion = update.status.exclusion;
  plan_ = update.plan;
  status_ = update.status;
  rules_.max_restarts = plan_.max_restarts;
  rules_.is_unattended = plan_.is_unattended;
  if (plan_.counters.rounds >= state_.counters.rounds) state_.counters = plan_.counters;
}

void NodePolicy::OnStopRequested(int signal, Instant now, Actions& actions) {
  if (!state_.leaving) {
    Cause cause =
        InterruptedBy({signal, quorum_.max > 1 ? state_.info.host : ""},
                      first_started_at_ ? std::optional(now - *first_started_at_) : std::nullopt);
    cause.host = state_.info.host;
    state_.leaving = {signal, std::move(cause), attempt_ ? now - attempt_->started_at() : 0s};
    grace_ends_at_ = now + rules_.shutdown_timeout;
  }
  const bool is_second_interrupt = signal == SIGINT && ++interrupts_ > 1;
  if (phase_ != Phase::kAttempt) return;
  is_second_interrupt ? attempt_->Force(now, actions) : attempt_->Stop(signal, now, actions);
}

void NodePolicy::OnOrder(Order order) {
  order.round = plan_.counters.rounds;
  order.saves = plan_.saves.count;
  state_.order = order;
  // Its owner knows best whether the disk has room again.
  if (!order.is_stop && plan_.phase == Plan::Phase::kGathering) state_.cleared_round = order.round;
}

// Brings the attempt into line with the plan.
void NodePolicy::Obey(Instant now, Actions& actions) {
  if (disconnected_ &&
      disconnected_->coordinator_host.empty()) {  // the others may be about to go on without it
    if (!attempt_->is_forced()) attempt_->Force(now, actions);
    return;
  }
  const Findings& findings = plan_.findings;
  const bool is_current =
      plan_.counters.rounds == state_.round && status_.placement && !disconnected_;
  if (is_current && plan_.phase == Plan::Phase::kRunning) return;
  if (is_current && plan_.phase == Plan::Phase::kCheckpointing && findings.recycle) {
    return attempt_->Checkpoint(*findings.recycle, now, actions);
  }
  if (!attempt_->is_stopping()) {
    attempt_->Stop(findings.interruption ? findings.interruption->signal : SIGTERM, now, actions);
  }
}

void NodePolicy::Observe(const Event& event, Actions& actions) {
  if (std::holds_alternative<event::RankExited>(event) ||
      std::holds_alternative<event::StartFailed>(event) ||
      std::holds_alternative<event::Trouble>(event)) {
    state_.failure = attempt_->failure();
    state_.succeeded = attempt_->succeeded();
  }
  state_.recycle = attempt_->recycle();
  if (!attempt_->over()) return;
  state_.failure = attempt_->failure();
  state_.first_finished = attempt_->first_finished();
  state_.died_warm = attempt_->died_warm();
  phase_ = Phase::kCleaning;
  actions.emplace_back(action::CleanUp{});
}

void NodePolicy::OnCleanupFinished(const event::CleanupFinished& cleaned, Instant now) {
  if (phase_ != Phase::kCleaning) return;
  phase_ = Phase::kWaiting;
  state_.done = true;
  state_.obstacle = cleaned.obstacle;
  state_.xids = cleaned.xids;
  state_.steps = cleaned.steps;
  state_.was_slow = cleaned.was_slow;
  state_.has_saved_on_error = cleaned.has_saved_on_error;
  if (rules_.is_unattended && !is_preflight_ && (state_.failure || plan_.findings.failure)) {
    std::vector<GpuSeat> seats = cleaned.gpus;
    state_.fitness = ReviewHardware(state_.failure, state_.xids, seats);
    if (!state_.fitness.gpus.empty()) gpus_ = std::move(seats);
  }
  state_.passed_preflight |= is_preflight_ && state_.succeeded;
  state_.lasted = now - attempt_->started_at();
  state_.none_saved = std::ranges::all_of(attempt_->ranks(), [&](const RankHistory& rank) {
    return rank.end && rank.end->status.signal == rules_.checkpoint_signal;
  });
}

// With no rank running here: goes on to whatever the plan has next.
void NodePolicy::Await(Instant now, Actions& actions) {
  if (!error_.empty())
    return Finish(state_.leaving ? OwnVerdict() : Verdict{kExitLauncherFailed, {}, error_},
                  actions);
  if (!status_.refusal.empty()) {
    return Finish({kExitLauncherFailed, {}, "the job refused this node: " + status_.refusal},
                  actions);
  }
  if (state_.leaving && status_.has_left) {
    Cause cause = state_.leaving->cause;
    if (plan_.counters.rounds > 0)
      cause.facts = {Interrupted{.signal = state_.leaving->signal, .goes_on_elsewhere = true}};
    return Finish(VerdictOn(std::move(cause)), actions);
  }
  const std::optional<Restart>& restart = plan_.restart;
  if (restart && restart->round == state_.round && restart->round > announced_round_) {
    announced_round_ = restart->round;
    actions.emplace_back(action::Announce{*restart});
    if (restart->blockage && restart->blockage->node_rank == placement_.node_rank)
      actions.emplace_back(action::AwaitClearance{*restart->blockage});
  }
  if (plan_.phase == Plan::Phase::kOver) return Finish(plan_.verdict, actions);
  if (disconnected_) {
    const bool may_wait =
        quorum_.elastic() || MayRestart(rules_, plan_.counters) || !status_.placement;
    if (state_.leaving || !disconnected_->coordinator_host.empty() || !quorum_.replaceable ||
        !may_wait || !state_.obstacle.empty()) {
      return Finish(OwnVerdict(), actions);
    }
    actions.emplace_back(action::Rejoin{*OwnVerdict().cause});
    disconnected_.reset();
    plan_ = plan_.Lasting();
    status_ = {};
    return;
  }
  if (status_.placement && plan_.counters.rounds > state_.round) TakePlacement(now, actions);
  if (!state_.leaving) return;
  if (!idle_since_) idle_since_ = now;
  // Peers that heard of the stop have the same grace. A host whose job goes on must outlast even a
  // slow or silent one, to hand the rendezvous over.
  Instant peers_done_at = *idle_since_;
  if (plan_.findings.interruption) {
    peers_done_at = grace_ends_at_;
  } else if (state_.info.location.hosts) {
    peers_done_at = grace_ends_at_ + rules_.kill_timeout + quorum_.silence;
  }
  leave_at_ = std::max(*idle_since_, peers_done_at) + kPatienceWithVerdict;
  const bool is_awaited =
      plan_.counters.rounds > 0 && (status_.placement || state_.info.location.hosts);
  if (!is_awaited || (interrupts_ > 1 && quorum_.max > 1) || now >= *leave_at_) {
    Finish(OwnVerdict(), actions);
  }
}

void NodePolicy::TakePlacement(Instant now, Actions& actions) {
  const int round = plan_.counters.rounds;
  if (plan_.phase == Plan::Phase::kPreparing) {
    if (status_.placement->node_rank == 0 && std::exchange(prepared_round_, round) != round) {
      actions.emplace_back(action::PrepareStore{plan_.master_address});
    }
    return;
  }
  state_ = {.info = state_.info,
            .counters = state_.counters,
            .leaving = state_.leaving,
            .passed_preflight = state_.passed_preflight,
            .order = state_.order,
            .round = round};
  if (plan_.phase != Plan::Phase::kRunning || state_.leaving) return;  // over before it began here
  state_.done = false;
  phase_ = Phase::kAttempt;
  placement_ = *status_.placement;
  is_preflight_ = plan_.is_preflight;
  attempt_.emplace(rules_, Attempt::Place{state_.info.host, placement_, state_.info.ranks}, now);
  if (!first_started_at_) first_started_at_ = now;
  actions.emplace_back(
      action::StartAttempt{.round = round,
                           .number = plan_.counters.attempts - 1,
                           .restarts = plan_.counters.restarts,
                           .max_restarts = plan_.max_restarts + plan_.counters.lessons.forgiven,
                           .placement = placement_,
                           .master_address = plan_.master_address,
                           .master_port = plan_.master_port,
                           .is_preflight = is_preflight_,
                           .starts_cold = plan_.counters.starts_cold,
                           .lessons = plan_.counters.lessons,
                           .saves = plan_.saves,
                           .gpus = gpus_});
}

// For when the coordinator's will not come: the best that this node knows.
Verdict NodePolicy::OwnVerdict() const {
  const Findings& findings = plan_.findings;
  const std::optional<Cause>& failure = findings.failure ? findings.failure : state_.failure;
  if (const auto& stop = findings.interruption ? findings.interruption : state_.leaving) {
    return VerdictOn(FailureOutranks(rules_, plan_.counters, failure, *stop) ? *failure
                                                                             : stop->cause);
  }
  if (findings.failure && !findings.failure->blames_peer) return VerdictOn(*findings.failure);
  const std::string& coordinator = disconnected_->coordinator_host;
  NodeLost loss{coordinator.empty() ? NodeLost::Role::kThisNode : NodeLost::Role::kRendezvousHost,
                0, disconnected_->why};
  // A keeper's kill at the end of the lease is no failure.
  if (failure && !failure->blames_peer && failure->exit_code != ExitCodeForSignal(SIGKILL))
    loss.beside = {*failure};
  return VerdictOn({.kind = CauseKind::kNodeLost,
                    .exit_code = kExitLauncherFailed,
                    .host = coordinator.empty() ? state_.info.host : coordinator,
                    .facts = {loss}});
}

bool NodePolicy::expects_restart() const {
  if (state_.leaving || plan_.findings.interruption) return false;
  if (is_preflight_) return state_.succeeded;
  const std::optional<Cause>& failure =
      plan_.findings.failure ? plan_.findings.failure : state_.failure;
  if (plan_.findings.departure || !plan_.findings.newcomer.empty() ||
      plan_.findings.is_restart_due || state_.died_warm)
    return true;
  if (failure && rules_.is_unattended) return MayRestart(rules_, plan_.counters);
  return failure ? WouldRetry(rules_, plan_.counters, *failure) : state_.recycle.has_value();
}

bool NodePolicy::speaks_for_job() const {
  if (disconnected_ && !disconnected_->coordinator_host.empty() && status_.is_deputy) return true;
  // One that has met nobody cannot know who else will speak.
  const bool has_met = !status_.host.empty() || plan_.counters.rounds > 0;
  return has_met ? status_.speaks_for_job : state_.info.node_rank.value_or(0) == 0;
}

void NodePolicy::Finish(Verdict verdict, Actions& actions) {
  phase_ = Phase::kOver;
  verdict_ = std::move(verdict);
  actions.emplace_back(action::Exit{});
}

}  // namespace rankrun
