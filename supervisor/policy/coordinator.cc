#include "supervisor/policy/coordinator.h"

#include "base/exit_codes.h"
#include "base/text.h"
#include "signals/names.h"
#include "supervisor/diagnose/failure/root_cause.h"
#include "supervisor/policy/attempt.h"
#include "supervisor/policy/judgement.h"
#include "supervisor/policy/recovery.h"

namespace rankrun {

namespace {

// A shorter wait for other nodes is not worth a message.
constexpr Duration kQuietWait = 2s;

Cause LossOf(const NodeStatus& node, const std::string& why) {
  return {.kind = CauseKind::kNodeLost,
          .exit_code = kExitLauncherFailed,
          .host = node.host,
          .facts = {NodeLost{NodeLost::Role::kPeer, node.placement->node_rank, why}}};
}

// Each node times its ranks from its own start of the attempt, so no clocks are compared.
bool IsBetterCause(const Cause& one, const Cause& other) {
  const auto number = [](const Cause& cause) { return cause.rank ? cause.rank->rank : -1; };
  // Its own node knows more by now, and more than the others.
  if (number(one) == number(other))
    return one.Find<Ending>() != nullptr || other.Find<Ending>() == nullptr ||
           one.kind != CauseKind::kHang;
  return std::tuple(one.blames_peer, one.after, number(one)) <
         std::tuple(other.blames_peer, other.after, number(other));
}

}  // namespace

Coordinator::Coordinator(Rules rules, const Quorum& quorum, Instant now, std::optional<Plan> plan,
                         const NodeStatuses& statuses)
    : rules_(std::move(rules)),
      quorum_(quorum),
      plan_(std::move(plan).value_or(
          Plan{.max_restarts = rules_.max_restarts, .is_unattended = rules_.is_unattended})),
      roster_(quorum, statuses),
      gathering_since_(now),
      told_missing_at_(now) {
  rules_.max_restarts = plan_.max_restarts;
  rules_.is_unattended = plan_.is_unattended;
  if (plan_.counters.rounds > 0) heirs_expected_until_ = now + kQuietWait;
}

void Coordinator::NoteState(const NodeId& id, NodeState state, Instant now) {
  roster_.NoteState(id, std::move(state), now);
}

void Coordinator::Lose(const NodeId& id, std::string why, Instant last_known_at,
                       Instant harmless_at) {
  const auto found = roster_.entries().find(id);
  if (found == roster_.entries().end() || plan_.phase == Phase::kOver) return;
  Roster::Entry& entry = found->second;
  if (entry.is_placed() && !IsDone(entry))
    start_not_before_ = std::max(start_not_before_, harmless_at);
  if (HasFinishedItsPart(entry)) plan_.is_finishing = entry.status.has_left = true;
  // A node's last words may be why the round ends.
  if (entry.state && entry.state->leaving) NoteLeavers(last_known_at);
  roster_.Lose(id, std::move(why), last_known_at);
}

void Coordinator::Decide(Instant now) {
  deadline_.reset();
  if (plan_.phase == Phase::kOver) return;
  deadline_ = roster_.Review(plan_.counters.rounds > 0, now);
  CatchUpWithNodes();
  roster_.ApplyExclusions(plan_.counters.lessons.exclusions);
  NoteLeavers(now);
  NoteLosses(now);
  if (in_round()) {
    NoteReports(now);
    NoteSaves(now);
    NoteNewcomers();
    NoteOrders(now);
    Steer(now);
  }
  if (in_round() && (plan_.findings.interruption || Reached(more_stops_expected_until_, now))) {
    if (SummaryIfDone()) ExcuseObstructed();
    if (const auto summary = SummaryIfDone())
      Conclude(JudgeRound(rules_, quorum_, *summary, plan_, roster_), now);
  }
  if (plan_.phase == Phase::kGathering) Gather(now);
  roster_.Prune();
  roster_.AppointSpeaker();
}

// After an outage, or a change of coordinator, nodes may know of later rounds than the plan does.
void Coordinator::CatchUpWithNodes() {
  for (const auto& [id, entry] : roster_.entries()) {
    if (!entry.admitted || !entry.state || entry.state->counters.rounds <= plan_.counters.rounds)
      continue;
    plan_ = plan_.Lasting();
    plan_.counters = entry.state->counters;
  }
}

void Coordinator::NoteLeavers(Instant now) {
  Findings& findings = plan_.findings;
  for (auto& [id, entry] : roster_.entries()) {
    if (!entry.state || !entry.state->leaving || entry.status.has_left) continue;
    const Interruption& leaving = *entry.state->leaving;
    const bool hosts = entry.state->info.location.hosts && plan_.counters.rounds > 0;
    if (!hosts && HasFinishedItsPart(entry)) {
      plan_.is_finishing = entry.status.has_left = true;
      continue;
    }
    // A host that has just taken over cannot count the nodes until they have followed.
    if (hosts && !in_round() && !Reached(heirs_expected_until_, now)) continue;
    if ((entry.status.placement || hosts) && roster_.CountAvailable() < quorum_.min) {
      if (!findings.interruption) findings.interruption = leaving;
      continue;
    }
    if (entry.status.placement && in_round() && !findings.departure) {
      findings.departure = LossOf(entry.status, "it was stopped by " + SignalName(leaving.signal));
      more_stops_expected_until_ = now + kSameStop;
    }
    if (findings.interruption || !entry.state->done) continue;
    // The rendezvous moves only between rounds, and once no lost node can still be running.
    entry.status.has_left =
        in_round() ? !hosts && IsDone(entry) && Reached(more_stops_expected_until_, now)
                   : !hosts || Reached(start_not_before_, now);
  }
}

bool Coordinator::HasFinishedItsPart(const Roster::Entry& entry) const {
  return plan_.phase == Phase::kRunning && !plan_.is_preflight && entry.is_placed() &&
         IsDone(entry) && entry.state->succeeded;
}

void Coordinator::NoteLosses(Instant now) {
  Findings& findings = plan_.findings;
  for (auto& [id, entry] : roster_.entries()) {
    if (entry.state || !entry.is_placed()) continue;
    entry.status.has_left = true;
    if (!in_round() || findings.departure) continue;
    findings.departure = LossOf(entry.status, entry.loss);
    if (started_at_) findings.departure->after = now - *started_at_;
    findings.failure_came_first = culprit_known_at_ && *culprit_known_at_ < entry.last_known_at;
  }
}

void Coordinator::NoteReports(Instant now) {
  Findings& findings = plan_.findings;
  // Ranks fail as their peers are stopped, which says nothing of the job.
  if (!findings.newcomer.empty() || findings.is_restart_due) return;
  for (const auto& [id, entry] : roster_.entries()) {
    if (!entry.status.placement || !entry.state || entry.state->round != plan_.counters.rounds)
      continue;
    if (entry.state->recycle && plan_.phase == Phase::kRunning && findings == Findings()) {
      findings.recycle = entry.state->recycle;
    }
  }
  for (const auto& [id, entry] : roster_.entries()) {
    if (!entry.status.placement || !entry.state || entry.state->round != plan_.counters.rounds)
      continue;
    const std::optional<Cause>& failure = entry.state->failure;
    if (!failure || (findings.recycle && !IsMemoryKill(failure->kind))) continue;
    if (!findings.failure || IsBetterCause(*failure, *findings.failure)) findings.failure = failure;
  }
  if (!findings.failure) return;
  const bool may_be_part_of_a_stop =
      findings.failure->exit_code == ExitCodeForSignal(SIGTERM) && quorum_.max > 1;
  if (!first_failure_at_ && may_be_part_of_a_stop) more_stops_expected_until_ = now + kSameStop;
  if (!first_failure_at_) first_failure_at_ = now;
  if (!culprit_known_at_ && !findings.failure->blames_peer) culprit_known_at_ = now;
}

void Coordinator::NoteSaves(Instant now) {
  if (!rules_.waits_for_saves) return;
  SaveTally::Nodes nodes;
  bool has_lost_node = false;
  for (const auto& [id, entry] : roster_.entries()) {
    if (!entry.status.placement) continue;
    if (!entry.state) {
      has_lost_node |= plan_.findings.departure.has_value();
    } else if (entry.state->round == plan_.counters.rounds) {
      nodes[id] = &*entry.state;
    }
  }
  if (const auto again_at = saves_.Update(nodes, has_lost_node, plan_, now))
    Reached(*again_at, now);
}

void Coordinator::NoteNewcomers() {
  int is_placed = 0;

  for (const auto& [id, entry] : roster_.entries()) {
    is_placed += entry.is_placed() ? 1 : 0;
    plan_.is_finishing |= !plan_.is_preflight && entry.is_placed() &&
                          entry.state->round == plan_.counters.rounds && entry.state->succeeded;
  }
  const bool is_ending =
      plan_.is_finishing || plan_.phase > Phase::kRunning || plan_.findings != Findings();
  for (auto& [id, entry] : roster_.entries()) {
    if (!entry.available() || entry.status.placement) continue;
    if (is_placed >= quorum_.max) {
      entry.status.is_spare = true;
    } else if (!is_ending) {
      plan_.findings.newcomer = entry.status.host.empty() ? "a node" : entry.status.host;
      return;
    }
  }
}

void Coordinator::NoteOrders(Instant now) {
  Findings& findings = plan_.findings;
  const auto has_saved_since = [&](int saves) {
    return plan_.saves.count > saves && !plan_.is_finishing;
  };
  const Lessons& lessons = plan_.counters.lessons;
  // Blocking launches are too slow to train with.
  bool restarts = lessons.blocks_launches && has_saved_since(lessons.saves);
  for (const auto& [id, entry] : roster_.entries()) {
    if (!entry.admitted || !entry.state || !entry.state->order) continue;
    const Order& order = *entry.state->order;
    const bool is_due = order.is_immediate || has_saved_since(order.saves);
    restarts |= is_due && !order.is_stop && order.round == plan_.counters.rounds;
    // With no rank running, there is no save to wait for.
    if (order.is_stop && (is_due || !in_round()) && !findings.interruption) {
      findings.interruption = {SIGTERM,
                               InterruptedBy({.signal = SIGTERM, .is_ordered = true}, std::nullopt),
                               now - started_at_.value_or(now)};
    }
  }
  if (restarts && plan_.phase == Phase::kRunning && !plan_.is_preflight && findings == Findings())
    findings.is_restart_due = true;
}

void Coordinator::Steer(Instant now) {
  const Findings& findings = plan_.findings;
  if (findings.interruption || findings.departure || !findings.newcomer.empty() ||
      findings.is_restart_due ||
      (findings.failure &&
       (culprit_known_at_ ||
        Reached(first_failure_at_.value_or(now) + Attempt::kWaitForCulprit, now)))) {
    plan_.phase = Phase::kStopping;
  } else if (findings.recycle && plan_.phase == Phase::kRunning) {
    plan_.phase = Phase::kCheckpointing;
  }
  if (plan_.phase != Phase::kPreparing) return;
  for (const auto& [id, entry] : roster_.entries()) {
    if (!entry.is_placed() || entry.status.placement->node_rank != 0) continue;
    const NodeState& first = *entry.state;
    if (first.store_round != plan_.counters.rounds) return;
    if (!first.store_error.empty()) return Finish({kExitLauncherFailed, {}, first.store_error});
    plan_.phase = Phase::kRunning;
    plan_.master_port = first.store_port;
    if (!plan_.is_preflight) ++plan_.counters.attempts;
    started_at_ = now;
  }
}

bool Coordinator::IsDone(const Roster::Entry& entry) const {
  return entry.state && entry.state->done && entry.state->round >= plan_.counters.rounds;
}

std::optional<AttemptSummary> Coordinator::SummaryIfDone() const {
  AttemptSummary summary{.saves = plan_.saves, .resumption = plan_.save_progress.resumption};
  if (plan_.findings.failure) summary.hung = TimeHungIn(*plan_.findings.failure);
  for (const auto& [id, entry] : roster_.entries()) {
    if (!entry.is_placed()) continue;
    if (!IsDone(entry)) return std::nullopt;
    const NodeState& state = *entry.state;
    summary.lasted = std::max(summary.lasted, state.lasted);
    if (state.steps > 0)
      summary.steps = std::min(state.steps, summary.steps > 0 ? summary.steps : state.steps);
    summary.has_saved_on_error |= state.has_saved_on_error;
    summary.succeeded &= state.succeeded;
    summary.none_saved &= state.none_saved;
    summary.died_warm |= state.died_warm && state.failure == plan_.findings.failure;
    if (state.first_finished &&
        (!summary.first_finished || state.first_finished->after < summary.first_finished->after))
      summary.first_finished = state.first_finished;
    if (state.failure) summary.failures.push_back(*state.failure);
    summary.xids.insert(summary.xids.end(), state.xids.begin(), state.xids.end());
    if (state.obstacle.empty()) continue;
    summary.obstacle = quorum_.max == 1
                           ? state.obstacle
                           : fmt::format("on {}, {}", Printable(state.info.host), state.obstacle);
  }
  return summary;
}

// A node with a stuck process or GPU is left out, if the job can do without it.
void Coordinator::ExcuseObstructed() {
  if (plan_.findings == Findings()) return;
  for (auto& [id, entry] : roster_.entries()) {
    if (!entry.is_placed() || entry.state->obstacle.empty() || entry.state->info.location.hosts ||
        roster_.CountAvailable() <= quorum_.min) {
      continue;
    }
    entry.status.refusal = "it cannot take part again, because " + entry.state->obstacle;
    entry.status.has_left = true;
  }
}

void Coordinator::Conclude(const NextStep& next_step, Instant now) {
  if (const auto* verdict = std::get_if<Verdict>(&next_step.next)) return Finish(*verdict);
  const int available = roster_.CountAvailable();
  const Saves saves = plan_.saves;
  plan_ = plan_.Lasting();
  plan_.restart = std::get<Restart>(next_step.next);
  plan_.expected_nodes = available >= quorum_.min ? available : kMostNodes;
  plan_.saves = saves;
  saves_.BeginRound();
  start_not_before_ = std::max(start_not_before_, now + next_step.delay);
  gathering_since_ = told_missing_at_ = now;
  started_at_ = first_failure_at_ = culprit_known_at_ = last_call_ends_at_ = std::nullopt;
  told_missing_.clear();
  NoteLeavers(now);
}

void Coordinator::Gather(Instant now) {
  NoteOrders(now);
  if (plan_.findings.interruption) return Finish(VerdictOn(plan_.findings.interruption->cause));
  if (HostIsLeaving()) return;
  const int available = roster_.CountAvailable();
  if (available < quorum_.min) {
    last_call_ends_at_.reset();
    const Instant give_up_at = gathering_since_ + quorum_.join_timeout;
    return Reached(give_up_at, now) ? GiveUpGathering() : AnnounceWhoIsMissing(give_up_at, now);
  }
  if (!last_call_ends_at_) last_call_ends_at_ = now + quorum_.last_call;
  if (available < std::min(quorum_.max, plan_.expected_nodes) &&
      !Reached(*last_call_ends_at_, now)) {
    return AnnounceWhoIsMissing(*last_call_ends_at_, now);
  }
  const bool one_is_busy = std::ranges::any_of(roster_.entries(), [](const auto& one) {
    return one.second.state && !one.second.state->done;
  });
  if (one_is_busy || IsBlocked(now) || !Reached(start_not_before_, now)) return;
  plan_.phase = Phase::kPreparing;
  std::tie(plan_.master_address, plan_.master_host) = roster_.AssignPlacements();
  plan_.waiting.clear();
  plan_.is_preflight =
      quorum_.preflight && std::ranges::any_of(roster_.entries(), [](const auto& one) {
        return one.second.is_placed() && !one.second.state->passed_preflight;
      });
  ++plan_.counters.rounds;
  NoteNewcomers();
}

void Coordinator::AnnounceWhoIsMissing(Instant give_up_or_start_at, Instant now) {
  // Every node hears this, so a large job hears it less often.
  const int available = roster_.CountAvailable();
  if (!Reached(told_missing_at_ + kQuietWait * (told_missing_.empty() ? 1 : 1 + available / 64),
               now)) {
    return;
  }
  const std::string attendance = DescribeAttendance(roster_.Candidates(), quorum_);
  if (attendance == told_missing_ && !Reached(told_missing_at_ + 1min, now)) return;
  told_missing_ = attendance;
  told_missing_at_ = now;
  Reached(now + 1min, now);
  plan_.waiting = fmt::format("waiting for nodes: {}; {} in {}", attendance,
                              available < quorum_.min ? "giving up" : "starting without more",
                              FormatDuration(give_up_or_start_at - now));
}

void Coordinator::GiveUpGathering() {
  const std::string story = fmt::format("after {}: {}", FormatDuration(quorum_.join_timeout),
                                        DescribeAttendance(roster_.Candidates(), quorum_));
  if (!plan_.restart || !plan_.restart->cause) {
    return Finish({kExitLauncherFailed,
                   {},
                   fmt::format("gave up waiting for nodes {}; start them, or raise --rdzv-conf "
                               "join_timeout",
                               story)});
  }
  Cause cause = *plan_.restart->cause;
  cause.facts.emplace_back(Detail{"restart", "given up " + story});
  Finish(VerdictOn(std::move(cause)));
}

void Coordinator::Finish(Verdict verdict) {
  if (plan_.phase == Phase::kGathering && plan_.restart) {  // what it announced did not happen
    using Kind = Restart::Kind;
    Counters& counters = plan_.counters;
    const Kind kind = plan_.restart->kind;
    if (kind == Kind::kRestart) --counters.restarts;
    if (kind == Kind::kRecycle) --counters.recycles;
    if (kind == Kind::kReform) --counters.reforms;
  }
  plan_.phase = Phase::kOver;
  plan_.verdict = std::move(verdict);
  plan_.waiting.clear();
  deadline_.reset();
}

bool Coordinator::HostIsLeaving() const {
  return std::ranges::any_of(roster_.entries(), [](const auto& one) {
    const std::optional<NodeState>& state = one.second.state;
    return state && state->leaving && state->info.location.hosts;
  });
}

bool Coordinator::IsBlocked(Instant now) {
  return plan_.restart && plan_.restart->blockage &&
         std::ranges::none_of(roster_.entries(),
                              [&](const auto& one) {
                                return one.second.state &&
                                       one.second.state->cleared_round == plan_.restart->round;
                              }) &&
         !Reached(gathering_since_ + kLongestBlockage, now);
}

std::vector<NodeId> Coordinator::Successors() const {
  std::vector<NodeId> ids;
  if (plan_.phase != Phase::kGathering || plan_.counters.rounds == 0) return ids;
  for (const Candidate& node : LineUp(roster_.Candidates(), kMostNodes)) ids.push_back(node.id);
  return ids;
}

bool Coordinator::Reached(Instant when, Instant now) {
  if (now < when) deadline_ = std::min(deadline_.value_or(when), when);
  return now >= when;
}

}  // namespace rankrun
