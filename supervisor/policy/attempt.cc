#include "supervisor/policy/attempt.h"

#include "base/text.h"
#include "signals/names.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/root_cause.h"

namespace rankrun {

Attempt::Attempt(Rules rules, const Place& place, Instant now)
    : rules_(std::move(rules)),
      host_(place.host),
      started_at_(now),
      ranks_running_(place.ranks),
      trees_left_(place.ranks) {
  for (int slot = 0; slot < place.ranks; ++slot)
    ranks_.push_back({{place.placement.first_rank + slot, slot, slot, slot,
                       place.placement.node_rank, host_, 0, rules_.is_command}});
}

std::optional<Instant> Attempt::deadline() const {
  return held_until_ ? held_until_ : explain_wait_at_ ? explain_wait_at_ : deadline_;
}

void Attempt::Step(const Event& event, Instant now, Actions& actions) {
  if (over()) return;
  std::visit(
      Overloaded{
          [&](const event::RankStarted& started) { ranks_.at(started.rank).id.pid = started.pid; },
          [&](const event::StartFailed& failed) {
            ranks_.at(failed.rank).start_failure = failed;
            --ranks_running_;
            if (phase_ < Phase::kStopping) Stop(SIGTERM, now, actions);
          },
          [&](const event::RankExited& exited) { OnRankExited(exited, now, actions); },
          [&](const event::TreeEmptied& emptied) {
            if (!std::exchange(ranks_.at(emptied.rank).tree_empty, true)) --trees_left_;
          },
          [&](const event::Resumed& resumed) {
            if (deadline_) *deadline_ += resumed.paused;
            if (explain_wait_at_) *explain_wait_at_ += resumed.paused;
            if (held_until_) *held_until_ += resumed.paused;
          },
          [&](const event::DeadlineReached&) { OnDeadline(now, actions); },
          [&](const event::Trouble& trouble) { OnTrouble(trouble, now, actions); },
          [&](const event::SavesChanged& changed) { OnSavesChanged(changed, now, actions); },
          [&](const event::HelpersAtWork& helpers) { helpers_at_work_ = helpers.names; },
          [](const auto&) {},
      },
      event);
  if (trees_left_ == 0) Enter(Phase::kOver, std::nullopt);
}

void Attempt::OnRankExited(const event::RankExited& exited, Instant now, Actions& actions) {
  ranks_.at(exited.rank).end = exited;
  --ranks_running_;
  if (phase_ == Phase::kStopping && !held_until_ && rules_.stop_scope == StopScope::kRank) {
    for (const int signal : stop_signals_)
      Send(exited.rank, signal, Recipients::kTree, now, actions);
  }
  if (phase_ >= Phase::kStopping) return;
  if (phase_ == Phase::kCheckpointing) {
    if (ranks_running_ == 0) Stop(SIGTERM, now, actions);
    return;
  }
  const bool is_victim = !exited.status.ok() && BlamesPeer(exited.facts);
  if (is_victim && phase_ == Phase::kRunning) Enter(Phase::kAwaitingCulprit, now + kWaitForCulprit);
  if ((!exited.status.ok() && !is_victim) ||
      (ranks_running_ == 0 && phase_ == Phase::kAwaitingCulprit)) {
    Stop(SIGTERM, now, actions);
  } else if (ranks_running_ == 0) {
    // Not before: one rank's helper, such as a server, may be serving the others.
    succeeded_ = true;
    Enter(Phase::kLingering, now + rules_.linger);
  }
}

void Attempt::OnTrouble(const event::Trouble& trouble, Instant now, Actions& actions) {
  using enum event::Trouble::Remedy;
  Cause cause = trouble.cause;
  if (!cause.after) cause.after = now - started_at_;
  if (trouble.remedy == kRecycle) return Checkpoint(std::move(cause), now, actions);
  if (trouble.remedy == kKillRank) {
    const int slot = cause.rank.value_or(RankId()).slot;
    // Once the attempt is ending for another reason, that stays the reason.
    RankHistory& history = ranks_.at(slot);
    if (!is_stopping() && !history.tree_empty) history.kill_cause = std::move(cause);
    Send(slot, SIGKILL, Recipients::kTree, now, actions);
    if (history.kill_cause && !is_stopping()) Stop(SIGTERM, now, actions);
    return;
  }
  // The verdict on a timeout counts even if the deaths of its victims have begun the stop.
  const auto* standstill = cause.Find<Standstill>();
  const bool explains_victims = standstill != nullptr &&
                                standstill->end != Standstill::End::kRankrun &&
                                failure().value_or(Cause()).blames_peer;
  if (trouble.remedy == kForbid
          ? is_stopping()
          : !is_steady() && phase_ != Phase::kAwaitingCulprit && !explains_victims)
    return;
  if (trouble.remedy == kForbid) cause.host = host_;
  stop_cause_ = std::move(cause);
  Stop(SIGTERM, now, actions);
}

void Attempt::Checkpoint(Cause recycle, Instant now, Actions& actions) {
  if (phase_ != Phase::kRunning) return;
  recycle_ = recycle;
  if (recycle.Find<FreshSave>() != nullptr) {
    actions.emplace_back(action::PrintNotice{std::move(recycle)});
    return Stop(SIGTERM, now, actions);
  }
  recycle.facts.emplace_back(Detail{
      "recycle", fmt::format("every rank gets {} and {} to save and exit; then the job restarts",
                             SignalName(rules_.checkpoint_signal),
                             FormatDuration(rules_.checkpoint_timeout))});
  actions.emplace_back(action::PrintNotice{std::move(recycle)});
  Enter(Phase::kCheckpointing, now + rules_.checkpoint_timeout);
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (ranks_[rank].running())
      actions.emplace_back(action::Signal{rank, rules_.checkpoint_signal, Recipients::kHandlers});
  }
}

std::optional<Cause> Attempt::failure() const {
  if (stop_cause_) return WithOwnError(*stop_cause_, ranks_, started_at_);
  if (!recycle_) return FindRootCause(ranks_, started_at_);
  for (const RankHistory& rank : ranks_) {
    if (rank.kill_cause) return rank.kill_cause;
  }
  // Any other end is an answer to the checkpoint signal, but these ranks never got to give theirs.
  std::vector<RankHistory> killed;
  std::ranges::copy_if(ranks_, std::back_inserter(killed), [](const RankHistory& rank) {
    return rank.end && rank.end->facts.oom_kill;
  });
  return FindRootCause(killed, started_at_);
}

std::optional<Cause> Attempt::first_finished() const {
  return FindFirstFinished(ranks_, started_at_);
}

bool Attempt::died_warm() const {
  const std::optional<Cause> cause = failure();
  const auto was_untrained = [](const RankHistory& rank) {
    return rank.end && rank.end->facts.died_warm;
  };
  return cause && (cause->rank && cause->rank->slot < std::ssize(ranks_)
                       ? was_untrained(ranks_.at(std::max(cause->rank->slot, 0)))
                       : std::ranges::all_of(ranks_, was_untrained));
}

bool Attempt::WaitsForHelpers(Instant now, Actions& actions) {
  const std::vector<std::string> names = std::exchange(helpers_at_work_, {});
  if (!is_lingering() || names.empty()) return false;
  deadline_ = now + std::max<Duration>(rules_.linger, kQuietGrace);
  if (!std::exchange(said_helpers_work_, true)) {
    actions.emplace_back(action::PrintMessage{
        fmt::format("all ranks have exited 0; waiting for {}, which {} still reading, "
                    "writing or sending; Ctrl-C ends {}",
                    JoinSome(names, names.size()), names.size() == 1 ? "is" : "are",
                    names.size() == 1 ? "it" : "them")});
  }
  return true;
}

void Attempt::OnSavesChanged(const event::SavesChanged& changed, Instant now, Actions& actions) {
  is_replacing_save_ = changed.is_replacing;
  if (changed.may_stop) ReleaseStop(now, actions);
  if (!held_until_ || !changed.waits_for_save || std::exchange(said_save_holds_stop_, true)) return;
  actions.emplace_back(action::PrintMessage{
      fmt::format("a save is in progress, and gets up to {} to finish (--shutdown-timeout)",
                  FormatDuration(*held_until_ - stop_began_at_))});
}

// To cut such a save off would leave the job with neither the old one nor the new.
bool Attempt::WaitsForReplacement(Instant now, Actions& actions) {
  if (phase_ != Phase::kStopping || !is_replacing_save_ || now < held_until_.value_or(*deadline_) ||
      now - stop_began_at_ >= rules_.checkpoint_timeout)
    return false;
  const Duration more = now + 1s - held_until_.value_or(*deadline_);
  if (held_until_) *held_until_ += more;
  *deadline_ += more;
  if (!std::exchange(said_save_outlasts_grace_, true)) {
    actions.emplace_back(action::PrintMessage{fmt::format(
        "that save is writing over the last one, so it gets up to {} (--checkpoint-timeout); "
        "Ctrl-C twice kills it now",
        FormatDuration(rules_.checkpoint_timeout))});
  }
  return true;
}

void Attempt::OnDeadline(Instant now, Actions& actions) {
  if (WaitsForReplacement(now, actions) || (held_until_ && now < *held_until_)) return;
  ReleaseStop(now, actions);
  if (explain_wait_at_ && now >= *explain_wait_at_) {
    explain_wait_at_.reset();
    actions.emplace_back(action::PrintMessage{fmt::format(
        "giving the job's processes up to {} to exit (--shutdown-timeout); Ctrl-C{} kills them now",
        FormatDuration(rules_.shutdown_timeout),
        std::ranges::count(stop_signals_, SIGINT) > 0 ? "" : " twice")});
  }
  if (!deadline_ || now < *deadline_ || WaitsForHelpers(now, actions)) return;
  if (phase_ == Phase::kKilling) {
    Enter(Phase::kOver, std::nullopt);
  } else if (phase_ == Phase::kStopping) {
    timed_out_ = true;
    Force(now, actions);
  } else {
    ended_lingering_ = phase_ == Phase::kLingering;
    if (phase_ == Phase::kCheckpointing) {
      actions.emplace_back(
          action::PrintMessage{"not every rank exited within --checkpoint-timeout; stopping them"});
    }
    Stop(SIGTERM, now, actions);
  }
}

void Attempt::Stop(int signal, Instant now, Actions& actions) {
  if (phase_ > Phase::kStopping || std::ranges::count(stop_signals_, signal) > 0) return;
  stop_signals_.push_back(signal);
  if (phase_ != Phase::kStopping) {
    Enter(Phase::kStopping, now + rules_.shutdown_timeout);
    stop_began_at_ = now;
    // The rest of the grace is for the stop signal.
    if (rules_.waits_for_saves) held_until_ = now + rules_.shutdown_timeout * 9 / 10;
    if (rules_.shutdown_timeout > 2 * kQuietGrace) explain_wait_at_ = now + kQuietGrace;
  }
  if (!held_until_) SendStop(signal, now, actions);
}

void Attempt::ReleaseStop(Instant now, Actions& actions) {
  if (!std::exchange(held_until_, std::nullopt)) return;
  if (said_save_holds_stop_) explain_wait_at_.reset();
  for (const int signal : stop_signals_) SendStop(signal, now, actions);
}

void Attempt::SendStop(int signal, Instant now, Actions& actions) {
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    const bool leader_first = rules_.stop_scope == StopScope::kRank && ranks_[rank].running();
    Send(rank, signal, leader_first ? Recipients::kLeader : Recipients::kTree, now, actions);
  }
}

void Attempt::Force(Instant now, Actions& actions) {
  if (phase_ == Phase::kKilling) deadline_ = std::min(deadline_.value_or(now), now + kQuietGrace);
  if (phase_ >= Phase::kKilling) return;
  Enter(Phase::kKilling, now + rules_.kill_timeout);
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    Send(rank, SIGKILL, Recipients::kTree, now, actions);
  }
}

void Attempt::Send(int rank, int signal, Recipients recipients, Instant now, Actions& actions) {
  RankHistory& history = ranks_[rank];
  if (history.tree_empty || history.signals_sent.contains(SIGKILL)) return;
  if (!history.first_signalled_at) history.first_signalled_at = now;
  history.signals_sent.insert(signal);
  if (signal == SIGKILL) {
    actions.emplace_back(action::Kill{rank});
  } else {
    actions.emplace_back(action::Signal{rank, signal, recipients});
  }
}

void Attempt::Enter(Phase phase, std::optional<Instant> deadline) {
  phase_ = phase;
  deadline_ = deadline;
  held_until_.reset();
  explain_wait_at_.reset();
}

}  // namespace rankrun
