#include "supervisor/policy/job.h"

#include <algorithm>
#include <csignal>

#include "base/exit_codes.h"
#include "signals/names.h"

namespace rankrun {
namespace {

// A scheduler signals ranks and launcher one after another, so a rank may die of the stop first.
constexpr Duration kSameStop = 250ms;

}  // namespace

Actions Job::Start(Instant now) {
  first_started_at_ = now;
  Actions actions;
  StartAttempt(now, actions);
  return actions;
}

std::optional<Instant> Job::deadline() const {
  if (phase_ == Phase::kBackoff) return restart_at_;
  return phase_ == Phase::kAttempt ? attempt().deadline() : std::nullopt;
}

Actions Job::Step(const Event& event, Instant now) {
  Actions actions;
  if (phase_ == Phase::kOver) return actions;
  if (const auto* stop = std::get_if<event::StopRequested>(&event)) {
    OnStopRequested(stop->signal, now, actions);
  } else if (phase_ == Phase::kAttempt) {
    attempt_->Step(event, now, actions);
    if (attempt_->over()) {
      phase_ = Phase::kCleaning;
      actions.emplace_back(action::CleanUp{});
    }
  } else if (const auto* cleaned = std::get_if<event::CleanupFinished>(&event)) {
    OnCleanupFinished(cleaned->obstacle, now, actions);
  } else if (phase_ == Phase::kBackoff && now >= restart_at_) {
    StartAttempt(now, actions);
  }
  return actions;
}

void Job::StartAttempt(Instant now, Actions& actions) {
  phase_ = Phase::kAttempt;
  attempt_.emplace(rules_, ranks_, now);
  actions.emplace_back(action::StartAttempt{.number = attempts_++, .restarts = restarts_});
}

void Job::OnStopRequested(int signal, Instant now, Actions& actions) {
  // A failure that had already ended the job stays its cause.
  const std::optional<Cause> failure = attempt().failure();
  const bool already_failed =
      phase_ != Phase::kBackoff && failure && !WouldRetry(*failure) &&
      failure->exit_code != ExitCodeForSignal(signal) &&
      now - attempt().started_at() - failure->after.value_or(0s) > kSameStop;
  if (!interruption_ && !already_failed)
    interruption_ = InterruptedBy(signal, now - first_started_at_);

  if (phase_ == Phase::kBackoff) {
    Finish(interruption_, actions);
  } else if (signal == SIGINT && ++interrupts_ > 1) {
    attempt_->Force(now, actions);
  } else {
    attempt_->Stop(signal, now, actions);
  }
}

bool Job::expects_restart() const {
  const std::optional<Cause> failure = attempt().failure();
  return !interruption_ && (failure ? WouldRetry(*failure) : attempt().recycle().has_value());
}

bool Job::WouldRetry(const Cause& cause) const {
  return restarts_ < rules_.max_restarts && !cause.retry_is_futile &&
         !rules_.no_retry_codes.contains(cause.exit_code);
}

void Job::OnCleanupFinished(const std::string& obstacle, Instant now, Actions& actions) {
  std::optional<Cause> cause = interruption_ ? interruption_ : attempt().failure();
  if (!cause && attempt().recycle()) return Recycle(obstacle, now, actions);
  if (!cause || interruption_) return Finish(std::move(cause), actions);

  if (WouldRetry(*cause) && obstacle.empty()) {
    const Duration delay = NextBackoff(now);
    actions.emplace_back(action::AnnounceRestart{*cause, ++restarts_, delay});
    phase_ = Phase::kBackoff;
    restart_at_ = now + delay;
    if (delay == 0s) StartAttempt(now, actions);
    return;
  }
  if (WouldRetry(*cause)) {
    cause->details.push_back({"restart", "not tried, because " + obstacle});
  } else if (restarts_ < rules_.max_restarts && !cause->retry_is_futile) {
    cause->details.push_back(
        {"restart", fmt::format("not tried, because {} is in --no-retry-codes", cause->exit_code)});
  } else if (restarts_ > 0 && restarts_ == rules_.max_restarts) {
    cause->details.push_back(
        {"restart", fmt::format("none left of {} (--max-restarts)", restarts_)});
  }
  Finish(std::move(cause), actions);
}

void Job::Recycle(const std::string& obstacle, Instant now, Actions& actions) {
  const event::RecycleRequested& request = *attempt().recycle();
  const bool unhandled = std::ranges::all_of(attempt().ranks(), [&](const RankHistory& rank) {
    return rank.end && rank.end->status.signal == rules_.checkpoint_signal;
  });
  const bool early = request.cause.after < rules_.recycle_min_uptime;
  early_recycles_ = early ? early_recycles_ + 1 : 0;
  futile_recycles_ = unhandled || (early && request.climbed_steeply) ? futile_recycles_ + 1 : 0;
  const std::string no_handler =
      fmt::format("no rank handles {}, so none saved", SignalName(rules_.checkpoint_signal));

  const bool loops = rules_.recycle_min_uptime > 0s && (futile_recycles_ > kMostFutileRecycles ||
                                                        early_recycles_ > kMostEarlyRecycles);
  if (!loops && obstacle.empty()) {
    if (unhandled) actions.emplace_back(action::Say{no_handler + "; restarting all the same"});
    ++recycles_;
    return StartAttempt(now, actions);
  }
  Cause cause = request.cause;
  cause.details.push_back(
      {"recycle",
       !loops      ? "not tried, because " + obstacle
       : unhandled ? "given up: " + no_handler + "; add a handler"
                   : "given up: the job is back at --recycle-at straight after each restart; "
                     "raise the budget, or lower --recycle-min-uptime if it does make progress"});
  Finish(std::move(cause), actions);
}

Duration Job::NextBackoff(Instant now) {
  quick_failures_ = now - attempt().started_at() < kQuickFailure ? quick_failures_ + 1 : 0;
  if (quick_failures_ < 2) return 0s;
  return std::min<Duration>(kFirstBackoff * (1 << std::min(quick_failures_ - 2, 16)),
                            kLongestBackoff);
}

void Job::Finish(std::optional<Cause> cause, Actions& actions) {
  phase_ = Phase::kOver;
  verdict_.exit_code = cause ? cause->exit_code : 0;
  verdict_.cause = std::move(cause);
  actions.emplace_back(action::Exit{});
}

}  // namespace rankrun
