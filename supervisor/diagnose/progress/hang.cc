#include "supervisor/diagnose/progress/hang.h"

#include <bit>

#include "base/exit_codes.h"

#include "supervisor/diagnose/progress/survey.h"

namespace rankrun {

namespace {

using Topic = Survey::Topic;
using End = Standstill::End;

constexpr Duration kTimeToSurveyWaits = 3s;
constexpr Duration kTimeToTakePulse = 10s;
constexpr Duration kShortestStall = 3s;
// If the launcher has not run for this long, the whole job was suspended, as Slurm can do.
constexpr Duration kLongestLapse = 5s;
// A rank that keeps the GIL writes its dump 15 s late.
constexpr Duration kPatienceWithDumps = 20s;

// Of many nodes that have the same reason to ask all the others, the first is enough.
Duration TurnToAsk(const NodeSnapshot& node) {
  return 250ms *
         static_cast<int>(std::bit_width(static_cast<unsigned>(node.attempt.placement.node_rank)));
}

// What this node knows without asking.
struct Local {
  Local(const NodeSnapshot& node, Instant now) : ranks(AnswerTo({Topic::kWaits}, node, now)) {
    for (const HangSample& rank : ranks.waits) {
      const CollectiveState& state = rank.state;
      if (rank.fate == HangSample::Fate::kFinished) continue;
      // Only other nodes' counts can show whether such a rank waits.
      if (!state.calls.empty() || state.is_blocked()) wait = std::max(wait, state.still_for);
      is_overdue |= state.IsOverdue(0s);
      heartbeat = std::max(heartbeat, rank.since_heartbeat);
    }
    for (const auto& [number, python] : node.pythons) {
      if (python.tallies) gap = std::max(gap, python.tallies->longest_gap());
    }
  }

  Survey ranks;
  Duration wait{};
  Duration gap{};                     // the longest without a collective, before that
  std::optional<Duration> heartbeat;  // the age of the oldest
  bool is_overdue = false;
};

}  // namespace

void HangWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  PassOnBulletin(node, now, step);
  if (!node.attempt.trains() || (timeout_ == 0s && !node.counts_collectives())) return;
  if (node.NewsOf<event::Resumed>() ||
      (looked_at_ != Instant() && now - looked_at_ > kLongestLapse))
    excused_at_ = now;
  if (const auto* asked = node.NewsOf<news::Surveyed>();
      asked && asked->topic <= Topic::kWaits && !is_asking_)
    PutOff(asked->topic, node, now + 1s + 2 * TurnToAsk(node));
  if (node.NewsOf<news::Pausing>() || node.NewsOf<event::Resumed>()) WarnOfPause(node, now, step);
  if (node.Inspected().heartbeats) reads_heartbeats_ = false;
  if (node.NewsOf<event::StopRequested>()) OnStopRequested(node, now, step);
  if (const auto* survey = node.NewsOf<Survey>(); survey && survey->topic <= Topic::kWaits) {
    is_asking_ = false;
    survey->is_ending ? Conclude(*survey, now, step) : Judge(*survey, node, now, step);
  }
  const Duration period = timeout_ > 0s ? std::min<Duration>(timeout_ / 8, 1s) : 1s;
  if (now >= looked_at_ + period) Look(node, looked_at_ = now, step);
  step.Reached(looked_at_ + period, now);
  if (verdict_due_at_) step.Reached(*verdict_due_at_, now);
  if (!step.Reached(conclude_at_, now)) return;
  conclude_at_ = Instant::max();
  is_asking_ = true;
  // The attempt ends whatever they show, so silent ranks may be signalled for their stacks.
  step.Ask(Topic::kWaits, kTimeToSurveyWaits, true);
}

void HangWatch::PassOnBulletin(const NodeSnapshot& node, Instant now, Step& step) {
  const auto* notice = node.NewsOf<Notice>();
  if (const auto* standstill =
          notice != nullptr && !notice_ ? notice->cause.Find<Standstill>() : nullptr) {
    notice_ = notice->cause;
    stalled_at_ = now - standstill->waited;
    step.findings.emplace_back(*notice);
  }
  // The job may finish before the next tally.
  if (node.NewsOf<StandstillEnded>() ||
      (node.NewsOf<news::AttemptEnded>() && node.attempt.succeeded)) {
    own_wait_.reset();
    if (std::exchange(notice_, std::nullopt))
      step.findings.emplace_back(StandstillEnded{now - stalled_at_});
  }
  if (const auto* verdict = node.NewsOf<event::Trouble>()) step.findings.emplace_back(*verdict);
  // Another node has come to the end first, and will tell.
  if (const auto* asked = node.NewsOf<news::Surveyed>(); asked && asked->is_ending)
    conclude_at_ = Instant::max();
}

void HangWatch::WarnOfPause(const NodeSnapshot& node, Instant now, Step& step) {
  PauseAndTimeout pause{Duration::max()};
  const Local here(node, now);
  for (const HangSample& rank : here.ranks.waits) {
    for (const GroupCount& count : rank.state.counts) {
      if (count.size > 1 && count.timeout > 0s)
        pause.timeout = std::min(pause.timeout, count.timeout);
    }
  }
  if (const auto* resumed = node.NewsOf<event::Resumed>()) pause.paused = resumed->paused;
  if (pause.timeout == Duration::max() || pause.paused.value_or(pause.timeout) < pause.timeout)
    return;
  step.findings.emplace_back(long_pause_ = pause);
  resumed_at_ = now;
}

void HangWatch::Look(const NodeSnapshot& node, Instant now, Step& step) {
  // While their disk does not answer, no pulse is taken, and so no hang is declared.
  if (timeout_ > 0s && now >= heartbeats_at_ + period_ && !std::exchange(reads_heartbeats_, true)) {
    heartbeats_at_ = now;
    step.requests.emplace_back(Inspection{.heartbeats = true});
  }
  const Local here(node, now);
  const bool runs = timeout_ > 0s && std::ranges::any_of(node.ranks(), &Rank::is_running);
  const Duration pause =
      runs ? here.heartbeat.value_or(JudgeStandstill(here.ranks.waits).idle_for) : 0s;
  // What PyTorch's timeout ends is no pause.
  if (learns_ && runs && !here.ranks.waits.empty() && !here.is_overdue && !hang_) {
    learnt_.Observe(Unexcused(pause, now),
                    here.heartbeat || node.first_backward_at() || node.saves.age);
    timeout_ = learnt_.For(node, now);
  }
  for (const HangSample& rank : here.ranks.waits) {
    const Frame* frame = LockWaitIn(rank.stack.frames);
    if (frame != nullptr && frame->is_lock_stale && least_wait_ > 0s &&
        rank.state.still_for >= least_wait_ && !std::exchange(has_named_lock_, true))
      step.findings.emplace_back(StaleLock{rank.id.rank, *frame});
  }
  if (own_wait_ && here.wait < *own_wait_) step.requests.emplace_back(Bulletin(StandstillEnded{}));
  if (own_wait_) own_wait_ = here.wait;
  if (is_asking_ || now < verdict_due_at_) return;
  const Duration turn = 2 * TurnToAsk(node);
  const Duration wait = Unexcused(here.wait, now) - turn;
  const bool is_quiet = runs && (here.heartbeat || !needs_heartbeat_) &&
                        pause >= timeout_ / 4 + std::min(turn, timeout_ / 4);
  const bool may_end = here.is_overdue || (timeout_ > 0s && wait >= kShortestStall);
  const bool may_tell = least_wait_ > 0s && !notice_ && wait >= std::max(least_wait_, 5 * here.gap);
  if (!is_quiet) seemed_hung_ = false;
  const Topic topic = is_quiet && now >= may_ask_at_[Topic::kPulse] ? Topic::kPulse : Topic::kWaits;
  if (topic == Topic::kWaits && (now < may_ask_at_[topic] || !(may_end || may_tell))) return;
  PutOff(topic, node, now);
  is_asking_ = true;
  step.Ask(topic, topic == Topic::kPulse ? kTimeToTakePulse : kTimeToSurveyWaits);
}

// Each node's answer costs the loop of the one that asks some time.
void HangWatch::PutOff(Topic topic, const NodeSnapshot& node, Instant from) {
  may_ask_at_[topic] =
      from + (topic == Topic::kPulse ? (learns_ ? std::min<Duration>(timeout_ / 16, 2min) : period_)
                                     : std::max<Duration>(2s, 50ms * node.attempt.placement.nodes));
}

void HangWatch::Judge(const Survey& survey, const NodeSnapshot& node, Instant now, Step& step) {
  if (std::ranges::any_of(survey.waits, &HangSample::is_in_debugger)) excused_at_ = now;
  if (now == excused_at_ || now < verdict_due_at_ || survey.waits.empty()) return;
  const HangVerdict verdict = JudgeStandstill(survey.waits);
  if (timeout_ > 0s && verdict.is_proven && Unexcused(verdict.shortest_wait, now) >= kShortestStall)
    hang_ = HangTimeout{.timeout = timeout_, .is_early = true};
  if (survey.topic == Topic::kPulse && !hang_) hang_ = HasHung(survey, verdict, now);
  if (hang_ || HasTimedOut(survey, now)) {
    exit_code_ = hang_ ? kExitHung : ExitCodeForSignal(SIGABRT);
    conclude_at_ = now;
    verdict_due_at_ = now + kTimeToSurveyWaits + 1s;
    return;
  }
  // Well over the job's longest gap so far. A rank that evaluates or compiles gets longer.
  const Local here(node, now);
  const Duration waited = Unexcused(verdict.standstill.waited, now);
  const bool is_for_work = verdict.idle_for < std::min<Duration>(waited / 2, 30s);
  if (least_wait_ == 0s || notice_ || !verdict.has_waits() ||
      waited < std::max(least_wait_ * (is_for_work ? 5 : 1), 5 * here.gap))
    return;
  Cause cause = CauseOf(verdict, End::kNone);
  cause.after = now - node.attempt.started_at;
  own_wait_ = here.wait;
  step.requests.emplace_back(Bulletin(Notice{std::move(cause)}));
}

std::optional<HangTimeout> HangWatch::HasHung(const Survey& pulse, const HangVerdict& verdict,
                                              Instant now) {
  HangTimeout hang{.timeout = timeout_, .is_learnt = learns_};
  bool has_heartbeats = false;
  for (const HangSample& rank : pulse.waits) {
    has_heartbeats |= rank.since_heartbeat.has_value();
    if (rank.since_heartbeat >= timeout_) hang.late_heartbeats.insert(rank.id.rank);
  }
  // A silent node is the rendezvous' business. Traffic shows from the second pulse on.
  const bool has_seen_traffic = std::exchange(seemed_hung_, pulse.silent_nodes == 0);
  if (pulse.silent_nodes > 0 || Unexcused(timeout_, now) < timeout_ ||
      (has_heartbeats ? hang.late_heartbeats.empty()
                      : !has_seen_traffic || verdict.idle_for < timeout_))
    return std::nullopt;
  return hang;
}

// NCCL's watchdog has the ranks write their dumps, and then sleeps for a minute before it aborts.
bool HangWatch::HasTimedOut(const Survey& survey, Instant now) {
  const auto has_dumped = [](const HangSample& one) { return !one.dump.empty(); };
  if (std::ranges::none_of(survey.waits, has_dumped) ||
      std::ranges::none_of(survey.waits,
                           [](const HangSample& one) { return one.state.IsOverdue(0s); }))
    return false;
  if (!first_dump_at_) first_dump_at_ = now;
  return now - *first_dump_at_ >= kPatienceWithDumps ||
         std::ranges::all_of(survey.waits, [&](const HangSample& one) {
           return has_dumped(one) || one.is_frozen() || one.fate == HangSample::Fate::kFinished;
         });
}

void HangWatch::Conclude(const Survey& survey, Instant now, Step& step) {
  verdict_due_at_ = now;
  HangVerdict verdict = JudgeStandstill(survey.waits);
  // A rank's own error says more.
  if (!hang_ && (!verdict.has_waits() || std::ranges::count(survey.waits, HangSample::Fate::kFailed,
                                                            &HangSample::fate) > 0))
    return;
  for (const HangSample& rank : survey.waits) {
    if (verdict.standstill.dump.empty()) verdict.standstill.dump = rank.dump;
    // Its heartbeat has stopped, while another's goes on.
    if (hang_ && !verdict.has_waits() && rank.since_heartbeat >= timeout_ && !verdict.culprit &&
        std::ranges::any_of(survey.waits, [&](const HangSample& one) {
          return one.since_heartbeat.value_or(timeout_) < timeout_ / 2;
        }))
      verdict.culprit = rank;
  }
  const Instant stalled_at = now - verdict.standstill.waited;
  Cause cause = CauseOf(std::move(verdict), hang_ ? End::kRankrun : End::kTimeout);
  if (long_pause_.paused && stalled_at > resumed_at_ - *long_pause_.paused - kShortestStall &&
      stalled_at < resumed_at_ + kLongestLapse)
    cause = {.kind = CauseKind::kHang, .facts = {long_pause_}};
  cause.exit_code = exit_code_;
  if (hang_) cause.facts.insert(cause.facts.begin(), *hang_);
  step.requests.emplace_back(Bulletin(
      event::Trouble{event::Trouble::Remedy::kEndAttempt, std::move(cause), survey.Stacks()}));
}

// The ranks may be gone in a moment, and the other nodes too, so this asks nobody.
void HangWatch::OnStopRequested(const NodeSnapshot& node, Instant now, Step& step) const {
  const Local here(node, now);
  const HangVerdict verdict = JudgeStandstill(here.ranks.waits);
  const bool is_alone = node.attempt.placement.nodes == 1;
  const bool is_unusual =
      Unexcused(here.wait, now) >= std::clamp<Duration>(2 * here.gap, kShortestStall, 1min);
  const bool waits_here = is_unusual && verdict.has_waits();
  // Other nodes may be waiting for a rank of this one.
  if (!waits_here && !notice_ && (is_alone || !is_unusual)) return;
  step.findings.emplace_back(
      StoppedInStandstill{here.ranks.Stacks(), notice_ && (!waits_here || !is_alone) ? *notice_
                                               : waits_here ? CauseOf(verdict, End::kRankrun)
                                                            : Cause()});
}

void HangWatch::NoteFailure(const news::RankFailed& failure, const NodeSnapshot& node,
                            Instant now) {
  if (!node.attempt.trains() || !node.counts_collectives() || now < verdict_due_at_ || hang_)
    return;
  // Under --no-journal, NCCL's watchdog leaves no word. It counts from the call, which may precede
  // the stall.
  const bool is_watchdog =
      !failure.has_error && failure.exit_code == ExitCodeForSignal(SIGABRT) &&
      std::ranges::any_of(Local(node, now).ranks.waits,
                          [](const HangSample& one) { return one.state.IsOverdue(3s); });
  if (!is_watchdog && !failure.has_timed_out) return;
  conclude_at_ = now + TurnToAsk(node);
  verdict_due_at_ = conclude_at_ + kTimeToSurveyWaits + 1s;
  exit_code_ = failure.exit_code;
}

}  // namespace rankrun
