#include "supervisor/monitors/stall_monitor.h"

#include <algorithm>
#include <csignal>

#include "base/exit_codes.h"
#include "supervisor/nodes/plan_json.h"
#include "supervisor/nodes/sample_json.h"
#include "supervisor/report/stall_diagnosis.h"

namespace rankrun {

namespace {

constexpr Duration kStallQueryTimeout = 3s;
constexpr Duration kShortestStall = 3s;
constexpr int kMostNodesWithWholeStacks = 32;

const char* StallTopic(StackCollector::Fate fate) {
  return fate == StackCollector::Fate::kEnding ? "last stall" : "stall";
}

void ShortenWaitersStacks(std::vector<HangSample>& samples) {
  for (HangSample& sample : samples) {
    std::vector<Frame>& frames = sample.stack.frames;
    if (sample.collectives && sample.collectives->waits && !frames.empty())
      frames = {InnermostOwn(frames)};
  }
}

}  // namespace

StallMonitor::StallMonitor(EventLoop& loop, const JobSpec& spec, CollectiveMonitor& collectives,
                           ClusterQuery& query, RunReporter& reporter,
                           std::function<void(Event)> on_event)
    : least_wait_(spec.stall_warning),
      collectives_(collectives),
      query_(query),
      reporter_(reporter),
      on_event_(std::move(on_event)),
      take_turn_(loop, [this] { AskForVerdict(exit_code_); }),
      verdict_(loop) {
  for (const Fate fate : {Fate::kMayLive, Fate::kEnding}) {
    query.Offer(StallTopic(fate), [this, fate](const ClusterQuery::Reply& reply) {
      if (!is_asking_) asked_by_other_at_ = Clock::now();
      collectives_.SampleAfresh(fate, [this, reply](std::vector<HangSample> samples) {
        if (start_.placement.nodes > kMostNodesWithWholeStacks) ShortenWaitersStacks(samples);
        reply(Encode(samples));
      });
    });
  }
  query.Hear("stalled", [this](const Json& news) { OnNotice(news); });
  query.Hear("timed out", [this](const Json& news) { OnVerdict(news); });
}

void StallMonitor::BeginAttempt(const Attempt& attempt, const action::StartAttempt& start) {
  attempt_ = &attempt;
  start_ = start;
  notice_.reset();
  own_wait_.reset();
  verdict_due_at_.reset();
  take_turn_.Cancel();
  ask_at_ = {};
}

bool StallMonitor::IsRunning() const {
  return attempt_ != nullptr && attempt_->is_undisturbed() && !start_.is_preflight;
}

std::pair<Duration, Duration> StallMonitor::LocalWait() const {
  Duration wait{};
  Duration gap{};
  for (const auto& [process, log] : collectives_.logs()) {
    const CollectiveState& state = log.latest().state;
    if ((state.waits || state.on_gpu) && Clock::now() - log.latest().at < kShortestStall)
      wait = std::max(wait, state.stayed_for);
    gap = std::max(gap, log.longest_gap());
  }
  return {wait, gap};
}

void StallMonitor::SampleAll(Fate fate, const OnSamples& then) {
  is_asking_ = true;
  query_.Ask(StallTopic(fate), kStallQueryTimeout,
             [this, then, round = start_.round](const auto& answers) {
               is_asking_ = false;
               const auto samples = Joined<HangSample>(answers);
               // Under `exec` in a step of several tasks, no launcher sees all the ranks.
               if (round == start_.round)
                 then(samples, std::ssize(samples) >= collectives_.world_size());
             });
}

void StallMonitor::Look() {
  if (!IsRunning() || least_wait_ == 0s || is_asking_) return;
  const auto [wait, gap] = LocalWait();
  if (own_wait_ && wait < *own_wait_) {
    query_.Tell("stalled", Json());
  } else if (own_wait_) {
    own_wait_ = wait;
  }
  const Instant now = Clock::now();
  if (!notice_ && now >= std::max(ask_at_, asked_by_other_at_ + least_wait_ / 2) &&
      wait >= WaitWorthNotice(least_wait_, gap, false) + 2 * TurnToAsk(start_.placement.node_rank))
    AskForNotice(gap);
}

void StallMonitor::AskForNotice(Duration longest_gap) {
  ask_at_ = Clock::now() + least_wait_ / 4;
  SampleAll(Fate::kMayLive, [this, longest_gap](const std::vector<HangSample>& samples,
                                                bool has_all_ranks) {
    const std::optional<Stall> stall = DiagnoseStall(samples, has_all_ranks);
    if (!stall || !IsRunning() || notice_ ||
        stall->LongestWait() < WaitWorthNotice(least_wait_, longest_gap, stall->IsForWork()))
      return;
    Cause cause = Describe(*stall, StallEnd::kNone);
    cause.after = Clock::now() - attempt_->started_at();
    query_.Tell("stalled",
                Json::Object{{"cause", Encode(cause)}, {"waited", Encode(stall->LongestWait())}});
    own_wait_ = LocalWait().first;
  });
}

void StallMonitor::OnNotice(const Json& news) {
  if (news["cause"].is_null()) {
    own_wait_.reset();
    if (std::exchange(notice_, std::nullopt)) reporter_.StallEnded(Clock::now() - stalled_at_);
  } else if (!notice_) {
    notice_ = Decoded<Cause>(news["cause"]);
    stalled_at_ = Clock::now() - Decoded<Duration>(news["waited"]);
    reporter_.PrintNotice({*notice_});
  }
}

// The job may finish before the next tally.
void StallMonitor::EndAttempt() {
  if (attempt_ != nullptr && attempt_->succeeded()) OnNotice({});
}

// The ranks may be gone in a moment, and the other nodes too, so this asks nobody.
void StallMonitor::OnStopRequested() {
  if (!IsRunning() || collectives_.logs().empty()) return;
  const std::vector<HangSample> samples = collectives_.Sample();
  const Duration unusual = std::clamp<Duration>(2 * LocalWait().second, kShortestStall, 1min);
  const std::optional<Stall> stall = DiagnoseStall(samples, start_.placement.nodes == 1);
  const bool waits_here = stall && stall->LongestWait() >= unusual;
  const bool may_be_awaited =
      start_.placement.nodes > 1 && std::ranges::any_of(samples, [&](const HangSample& one) {
        return one.collectives && one.collectives->stayed_for >= unusual &&
               one.fate == HangSample::Fate::kRunning;
      });
  if (!waits_here && !may_be_awaited && !notice_) return;
  const bool knows_more = notice_ && (!waits_here || start_.placement.nodes > 1);
  reporter_.StoppedInStall(StacksOf(samples), knows_more   ? *notice_
                                              : waits_here ? Describe(*stall, StallEnd::kRankrun)
                                                           : Cause());
}

void StallMonitor::Explain(const std::string& traceback, int exit_code,
                           std::function<void()> then) {
  // NCCL's watchdog aborts the process, and leaves no exception.
  const bool may_be_watchdog = exit_code == ExitCodeForSignal(SIGABRT) &&
                               std::ranges::any_of(collectives_.logs(), [](const auto& log) {
                                 const CollectiveState& state = log.second.latest().state;
                                 return state.on_gpu && state.stayed_for >= kShortestStall;
                               });
  if (!IsRunning() || collectives_.logs().empty() || verdict_due_at_ ||
      (!IsCollectiveTimeout(traceback) && !may_be_watchdog))
    return then();
  const Duration turn = TurnToAsk(start_.placement.node_rank);
  verdict_due_at_ = Clock::now() + turn + kStallQueryTimeout + 1s;
  exit_code_ = exit_code;
  take_turn_.SetAfter(turn);
  verdict_.Await([this] { return !IsRunning() || Clock::now() >= verdict_due_at_; },
                 std::move(then));
}

void StallMonitor::AskForVerdict(int exit_code) {
  if (!IsRunning() || Clock::now() - asked_by_other_at_ < 1s) return;
  SampleAll(
      Fate::kEnding, [this, exit_code](const std::vector<HangSample>& samples, bool has_all_ranks) {
        verdict_due_at_ = Clock::now();
        const std::optional<Stall> stall = DiagnoseStall(samples, has_all_ranks);
        // A rank's own error says more.
        if (!stall || std::ranges::count(samples, HangSample::Fate::kFailed, &HangSample::fate) > 0)
          return;
        const bool raised =
            std::ranges::count(samples, HangSample::Fate::kTimedOut, &HangSample::fate) > 0;
        Cause cause = Describe(*stall, raised ? StallEnd::kTimeout : StallEnd::kAbort);
        cause.exit_code = exit_code;
        query_.SayOnOtherNodes(reporter_.ShowHungStacks(StacksOf(samples), cause));
        query_.Tell("timed out", Encode(cause));
      });
}

void StallMonitor::OnVerdict(const Json& news) {
  on_event_(event::Hung{.cause = Decoded<Cause>(news), .explains_victims = true});
}

}  // namespace rankrun
