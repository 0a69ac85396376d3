#include "supervisor/diagnose/progress/standstill.h"

#include <fmt/format.h>

#include <csignal>

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/diagnose/failure/errors.h"
#include "supervisor/diagnose/progress/survey.h"

namespace rankrun {

namespace {

using HangSamples = std::vector<HangSample>;

constexpr Duration kTimeToSurveyWaits = 3s;
constexpr Duration kShortestStall = 3s;
constexpr size_t kMostPlaces = 4;

Collective CallOf(const HangSample& sample) {
  return sample.collectives.value_or(CollectiveState()).call;
}

RankStack OnlyPlacesOf(RankStack stack) {
  if (!WaitsForLoader(stack.frames)) stack.loaders.clear();
  for (PythonStack& loader : stack.loaders) {
    if (!loader.frames.empty()) loader.frames = {InnermostOwn(loader.frames)};
  }
  const Frame own = stack.frames.empty() ? Frame() : InnermostOwn(stack.frames);
  std::erase_if(stack.frames,
                [&](const Frame& frame) { return frame != own && !WaitsForLoader({frame}); });
  return stack;
}

// The largest groups come first.
template <typename Key>
std::vector<RanksAlike> Grouped(const HangSamples& samples, Key key_of) {
  std::map<std::string, RanksAlike> by_key;
  for (const HangSample& sample : samples) {
    RanksAlike& alike = by_key[key_of(sample)];
    const Collective call = CallOf(sample);
    if (alike.ranks.empty()) alike = {{}, OnlyPlacesOf(sample.stack), call};
    alike.ranks.insert(sample.stack.rank);
    alike.waited =
        std::max(alike.waited, sample.collectives.value_or(CollectiveState()).stayed_for);
    if (alike.call.number != call.number) alike.call.number = 0;
    if (alike.call.peer != call.peer) alike.call.peer.reset();
  }
  std::vector<RanksAlike> groups;
  groups.reserve(by_key.size());
  for (auto& [key, alike] : by_key) groups.push_back(std::move(alike));
  std::ranges::sort(groups, {}, [](const RanksAlike& one) {
    return std::pair(-std::ssize(one.ranks), one.stack.rank);
  });
  if (groups.size() <= kMostPlaces) return groups;
  // The odd one out is the one to look at.
  std::swap(groups[kMostPlaces - 1], groups.back());
  RanksAlike rest;
  for (; groups.size() > kMostPlaces; groups.pop_back(), ++rest.other_places)
    rest.ranks.merge(groups.back().ranks);
  groups.push_back(std::move(rest));
  return groups;
}

std::string KeyOfPlace(const HangSample& sample) {
  const RankStack stack = OnlyPlacesOf(sample.stack);
  if (stack.frames.empty()) return std::to_string(static_cast<int>(stack.problem));
  std::set<std::string> loaders;
  for (const PythonStack& one : stack.loaders)
    loaders.insert(one.frames.empty() ? std::to_string(one.pid) : PlaceOf(one.frames));
  return fmt::format("{} {} {}", PlaceOf(stack.frames), WaitsForLoader(stack.frames),
                     Join({loaders.begin(), loaders.end()}, " "));
}

std::string SizeOf(const Collective& call) {
  return fmt::format("{} {}", call.elements.value_or(0), call.dtype);
}

bool SizesDiffer(const Stall& stall) {
  std::map<std::string, std::set<std::string>> sizes;
  for (const HangSample& sample : stall.waiting)
    sizes[CallOf(sample).name].insert(SizeOf(CallOf(sample)));
  return stall.culprits.empty() &&
         std::ranges::any_of(sizes, [](auto& call) { return call.second.size() > 1; });
}

Standstill::Reason ReasonFor(const Stall& stall) {
  using enum Standstill::Reason;
  if (!stall.culprits.empty())
    return stall.culprits[0].fate == HangSample::Fate::kFinished ? kCulpritHasFinished : kCulprit;
  if (!stall.others.empty()) return kSomeAreElsewhere;
  if (std::ranges::all_of(stall.waiting, &Collective::is_point_to_point, CallOf))
    return kUnmatchedTransfers;
  std::set<std::string> names;
  for (const HangSample& sample : stall.waiting) names.insert(CallOf(sample).name);
  names.erase("");
  return names.size() > 1 ? kDifferentCalls : SizesDiffer(stall) ? kDifferentSizes : kNoneIsMissing;
}

// The longest that a rank of this node has been waiting, and the longest gap before that.
std::pair<Duration, Duration> LocalWait(const NodeSnapshot& node, Instant now) {
  Duration wait{};
  Duration gap{};
  for (const auto& [number, python] : node.pythons) {
    if (!python.tallies) continue;
    const Tally& latest = python.tallies->latest();
    if ((latest.state.waits || latest.state.on_gpu) && now - latest.at < kShortestStall)
      wait = std::max(wait, latest.state.stayed_for);
    gap = std::max(gap, python.tallies->longest_gap());
  }
  return {wait, gap};
}

}  // namespace

void PutBlameOn(const HangSample& rank, Cause& cause) {
  (cause.rank = rank.id)->pid = rank.stack.pid;
  cause.facts.emplace_back(rank.stack);
}

Cause CauseOf(const Stall& stall, Standstill::End end) {
  const bool sizes_differ = SizesDiffer(stall);
  const auto key_of_call = [&](const HangSample& one) {
    const Collective call = CallOf(one);
    const std::vector<Frame>& frames = one.stack.frames;
    // Ranks that poll for one collective are met at any line of their loop.
    const bool polls = call.number > 0 && !frames.empty() && LibraryOf(frames[0].file).empty() &&
                       !call.is_explicit;
    return call.name + (sizes_differ ? SizeOf(call) : "") +
           (polls ? frames[0].file + frames[0].function : PlaceOf(frames));
  };
  Standstill standstill{end, ReasonFor(stall), Grouped(stall.waiting, key_of_call),
                        Grouped(stall.culprits.empty() ? stall.others : stall.culprits, KeyOfPlace),
                        stall.LongestWait()};
  for (RanksAlike& alike : standstill.waiting) {
    if (!sizes_differ) alike.call.elements.reset();
  }
  Cause cause{.kind = CauseKind::kHang, .exit_code = kExitHung, .facts = {std::move(standstill)}};
  if (!stall.culprits.empty()) PutBlameOn(stall.culprits[0], cause);
  return cause;
}

void StandstillWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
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
  if (const auto* asked = node.NewsOf<news::Surveyed>();
      asked && asked->topic == Survey::Topic::kWaits && !is_asking_)
    asked_by_other_at_ = now;
  if (const Survey* survey = node.SurveyOf(Survey::Topic::kWaits)) Judge(*survey, node, now, step);
  if (!node.attempt.trains() || !node.counts_collectives()) return;
  if (node.NewsOf<event::StopRequested>()) OnStopRequested(node, now, step);
  if (node.NewsOf<news::RanksSampled>()) FollowWaits(node, now, step);
  if (verdict_due_at_) step.Reached(*verdict_due_at_, now);
  if (!step.Reached(ask_for_verdict_at_, now)) return;
  ask_for_verdict_at_ = Instant::max();
  if (now - asked_by_other_at_ < 1s) return;
  is_asking_ = true;
  step.Ask(Survey::Topic::kWaits, kTimeToSurveyWaits, true);
}

void StandstillWatch::FollowWaits(const NodeSnapshot& node, Instant now, Step& step) {
  if (least_wait_ == 0s || is_asking_) return;
  const auto [wait, gap] = LocalWait(node, now);
  if (own_wait_ && wait < *own_wait_) step.requests.emplace_back(Bulletin(StandstillEnded{}));
  if (own_wait_) own_wait_ = wait;
  if (notice_ || now < std::max(ask_at_, asked_by_other_at_ + least_wait_ / 2) ||
      wait < WaitWorthNotice(least_wait_, gap, false) +
                 2 * TurnToAsk(node.attempt.placement.node_rank))
    return;
  ask_at_ = now + least_wait_ / 4;
  is_asking_ = true;
  step.Ask(Survey::Topic::kWaits, kTimeToSurveyWaits);
}

void StandstillWatch::Judge(const Survey& survey, const NodeSnapshot& node, Instant now,
                            Step& step) {
  using enum HangSample::Fate;
  is_asking_ = false;
  // Under `exec` in a step of several tasks, no launcher sees all the ranks.
  const bool has_all_ranks = std::ranges::none_of(node.pythons, [&](const auto& entry) {
    return entry.second.tallies && entry.second.group.world_size > std::ssize(survey.waits);
  });
  const std::optional<Stall> stall = DiagnoseStall(survey.waits, has_all_ranks);
  const auto has = [&](HangSample::Fate fate) {
    return std::ranges::count(survey.waits, fate, &HangSample::fate) > 0;
  };
  if (survey.is_ending) {
    verdict_due_at_ = now;
    if (!stall || has(kFailed)) return;  // a rank's own error says more
    Cause cause =
        CauseOf(*stall, has(kTimedOut) ? Standstill::End::kTimeout : Standstill::End::kAbort);
    cause.exit_code = exit_code_;
    step.requests.emplace_back(Bulletin(
        event::Trouble{event::Trouble::Remedy::kEndAttempt, std::move(cause), survey.Stacks()}));
    return;
  }
  const auto [wait, gap] = LocalWait(node, now);
  if (!stall || !node.attempt.trains() || notice_ ||
      stall->LongestWait() < WaitWorthNotice(least_wait_, gap, stall->IsForWork()))
    return;
  Cause cause = CauseOf(*stall, Standstill::End::kNone);
  cause.after = now - node.attempt.started_at;
  own_wait_ = wait;
  step.requests.emplace_back(Bulletin(Notice{std::move(cause)}));
}

// The ranks may be gone in a moment, and the other nodes too, so this asks nobody.
void StandstillWatch::OnStopRequested(const NodeSnapshot& node, Instant now, Step& step) const {
  const Survey here = AnswerTo({Survey::Topic::kWaits}, node, now);
  const bool is_alone = node.attempt.placement.nodes == 1;
  const Duration unusual =
      std::clamp<Duration>(2 * LocalWait(node, now).second, kShortestStall, 1min);
  const std::optional<Stall> stall = DiagnoseStall(here.waits, is_alone);
  const bool waits_here = stall && stall->LongestWait() >= unusual;
  const bool may_be_awaited =
      !is_alone && std::ranges::any_of(here.waits, [&](const HangSample& one) {
        return one.collectives && one.collectives->stayed_for >= unusual &&
               one.fate == HangSample::Fate::kRunning;
      });
  if (!waits_here && !may_be_awaited && !notice_) return;
  const bool knows_more = notice_ && (!waits_here || !is_alone);
  step.findings.emplace_back(
      StoppedInStandstill{here.Stacks(), knows_more   ? *notice_
                                         : waits_here ? CauseOf(*stall, Standstill::End::kRankrun)
                                                      : Cause()});
}

void StandstillWatch::NoteFailure(const news::RankFailed& failure, const NodeSnapshot& node,
                                  Instant now) {
  // NCCL's watchdog aborts the process, and leaves no exception.
  const bool may_be_watchdog = failure.exit_code == ExitCodeForSignal(SIGABRT) &&
                               std::ranges::any_of(node.pythons, [](const auto& entry) {
                                 const std::optional<TallyLog>& log = entry.second.tallies;
                                 return log && log->latest().state.on_gpu &&
                                        log->latest().state.stayed_for >= kShortestStall;
                               });
  if (!node.attempt.trains() || !node.counts_collectives() || verdict_due_at_ ||
      (!IsCollectiveTimeout(failure.traceback) && !may_be_watchdog))
    return;
  ask_for_verdict_at_ = now + TurnToAsk(node.attempt.placement.node_rank);
  verdict_due_at_ = ask_for_verdict_at_ + kTimeToSurveyWaits + 1s;
  exit_code_ = failure.exit_code;
}

}  // namespace rankrun
