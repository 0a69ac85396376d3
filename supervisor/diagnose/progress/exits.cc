#include "supervisor/diagnose/progress/exits.h"

#include "supervisor/model/traceback.h"

namespace rankrun {

namespace {

constexpr Duration kNoticeOfStuckExitAfter = 10s;
constexpr int kGracesForComputing = 10;
// A rank that still runs this long after its peers began to exit 0 is worth a notice.
constexpr Duration kPatienceWithLastRank = 5min;

const PythonFailure* FailureThatLingers(const Rank& rank, const NodeSnapshot& node, Instant now) {
  const PythonProcess* python = node.Python(rank.python);
  if (python == nullptr || !rank.is_running || python->ended_at || !python->failure ||
      now - python->failure->at <= 1s)
    return nullptr;
  if (python->failure->is_unwinding ? python->group.stage == GroupState::Stage::kLeft
                                    : !python->failure->is_uncaught)
    return nullptr;
  // A wrapper script may have started it beside the real one, and not care.
  const auto is_beside = [&](const auto& entry) {
    const PythonProcess& other = entry.second;
    return other.slot == python->slot && other.parent == 0 && &other != python && !other.ended_at;
  };
  const bool is_the_rank = python->pid == rank.id.pid || python->group.joins > 0 ||
                           std::ranges::none_of(node.pythons, is_beside);
  return is_the_rank ? &*python->failure : nullptr;
}

}  // namespace

std::optional<event::Trouble> StuckExitWatch::Next(const NodeSnapshot& node, Instant now,
                                                   Step& step) {
  if (!node.attempt.is_undisturbed) return std::nullopt;
  bool has_any = false;
  bool needs_stacks = false;
  for (const Rank& rank : node.ranks()) {
    const PythonFailure* failure = FailureThatLingers(rank, node, now);
    if (failure == nullptr) continue;
    has_any = true;
    if (node.Inspected().processes) {
      const ActivityTracker& activity = rank.activity;
      const Duration still_for =
          now - std::max({failure->at, activity.active_at(), activity.traffic_at()});
      const bool ends =
          !failure->is_unwinding && still_for >= std::max<Duration>(grace_, 3s) *
                                                     (activity.is_busy() ? kGracesForComputing : 1);
      if (!ends &&
          (now - failure->at < kNoticeOfStuckExitAfter || !noticed_.insert(rank.python).second))
        continue;
      needs_stacks |= due_.insert_or_assign(rank.python, ends).second;
    }
    const auto due = node.Inspected().stacks == Inspection::Stacks::kAll
                         ? due_.extract(rank.python)
                         : decltype(due_)::node_type();
    if (!due) continue;
    const RankStack stack = node.StackOf(rank);
    if (IsInDebugger(stack.frames)) continue;
    const bool ends = due.mapped();
    Cause cause{.rank = rank.id,
                .after = (ends ? failure->at : now) - node.attempt.started_at,
                .facts = {StuckExit{stack.frames, ends ? "" : ErrorLineOf(failure->traceback),
                                    grace_, ends, failure->is_unwinding}},
                .traceback = ends ? failure->traceback : ""};
    cause.rank->pid = stack.pid;
    if (ends) return event::Trouble{event::Trouble::Remedy::kEndAttempt, std::move(cause)};
    if (node.attempt.is_steady) step.findings.emplace_back(Notice{std::move(cause)});
  }
  if (has_any && node.NewsOf<news::RanksSampled>())
    step.requests.emplace_back(Inspection{.processes = true});
  if (needs_stacks) step.requests.emplace_back(Inspection{Inspection::Stacks::kAll});
  return std::nullopt;
}

LastRankWatch::LastRankWatch(Duration hang_timeout)
    : patience_(hang_timeout > 0s ? std::min(hang_timeout / 2, kPatienceWithLastRank)
                                  : kPatienceWithLastRank) {}

void LastRankWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  if (!node.attempt.trains() ||
      (!node.plan.is_finishing && std::ranges::all_of(node.trees(), &Rank::is_running)))
    return;
  if (const Survey* survey = node.SurveyOf(Survey::Topic::kRunning);
      survey != nullptr &&
      std::ranges::count(survey->groups, false, &GroupSample::has_ended) == 1) {
    ask_at_ = Instant::max();
    step.findings.emplace_back(
        LastRank{std::ranges::find(survey->groups, false, &GroupSample::has_ended)->id, patience_});
  }
  if (!ask_at_) ask_at_ = now + patience_;
  if (!step.Reached(*ask_at_, now)) return;
  ask_at_ = now + patience_;
  step.Ask(Survey::Topic::kRunning, 10s);
}

}  // namespace rankrun
