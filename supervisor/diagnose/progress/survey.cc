#include "supervisor/diagnose/progress/survey.h"

#include "supervisor/diagnose/failure/errors.h"

namespace rankrun {

namespace {

constexpr Duration kLately = 30s;
constexpr int kMostNodesWithWholeStacks = 32;

// As of now. A rank that has stopped telling is taken to wait for nobody.
std::optional<CollectiveState> CollectivesOf(const Rank& rank, const NodeSnapshot& node,
                                             Instant now) {
  const TallyLog* log = node.TalliesOf(rank);
  const bool is_silent = node.IsSilent(rank, now) && node.Python(rank.python)->tallies;
  if (log == nullptr)
    return is_silent ? std::optional(CollectiveState{.is_silent = true}) : std::nullopt;
  CollectiveState state = log->latest().state;
  const Duration age = now - log->latest().at;
  if (is_silent)
    return CollectiveState{
        .counts = state.counts, .still_for = state.still_for + age, .is_silent = true};
  if (!log->latest().stack.empty() && rank.is_running) {
    state.still_for += age;
    state.stayed_for += state.stayed_for > 1s ? age : 0s;
  }
  return state;
}

HangSample PulseOf(const Rank& rank, const NodeSnapshot& node, Instant now) {
  // What the command does beside the ranks that it has started is progress too.
  const Rank& tree = node.rows[rank.id.slot];
  const bool some_are_busy = std::ranges::any_of(
      node.ranks(), [](const Rank& one) { return one.is_running && one.activity.is_busy(); });
  const TallyLog* log = node.TalliesOf(rank);
  return {
      .stack = node.StackOf(rank),
      .id = rank.id,
      .still_for = now - std::max({rank.activity.active_at(), rank.activity.traffic_at(),
                                   tree.activity.active_at(),
                                   log != nullptr ? log->counted_at() : Instant()}),
      .busy = rank.activity.is_busy() || (tree.activity.is_busy() && !some_are_busy),
      .active_links = rank.active_links,
      .since_heartbeat = tree.heartbeat_at ? std::optional(now - *tree.heartbeat_at) : std::nullopt,
      .collectives = CollectivesOf(rank, node, now)};
}

// From its tallies, which outlast it.
HangSample WaitOf(const Rank& rank, const NodeSnapshot& node, Instant now) {
  using enum HangSample::Fate;
  HangSample sample{
      .stack = node.StackOf(rank), .id = rank.id, .collectives = CollectivesOf(rank, node, now)};
  const PythonProcess* python = node.Python(rank.python);
  const TallyLog* log = node.TalliesOf(rank);
  const Tally* tally = log != nullptr ? &log->latest() : nullptr;
  if (rank.exit_code == 0 || (log != nullptr && python->has_finished && !python->failure))
    sample.fate = kFinished;
  if (log != nullptr && python->failure && !python->failure->traceback.empty()) {
    const PythonFailure& failure = *python->failure;
    const bool timed_out = IsCollectiveTimeout(failure.traceback);
    const bool is_victim = IsLossOfPeer(failure.traceback);
    sample.fate = timed_out ? kTimedOut : is_victim ? kRunning : kFailed;
    const std::optional<Tally>& wait = log->last_wait();
    const bool was_waiting = wait && failure.at - wait->at < TallyLog::kSilence;
    if (wait && is_victim && (timed_out || was_waiting)) {
      tally = &*wait;
      (sample.collectives = wait->state)->stayed_for += was_waiting ? failure.at - wait->at : 0s;
    }
  }
  // The tally after its last collective may still tell of the step that led there.
  sample.works = log != nullptr && now - log->worked_at() < kLately &&
                 log->worked_at() > log->counted_at() + 1500ms;
  if (node.IsSilent(rank, now) && python->stack_at > (tally != nullptr ? tally->at : Instant()))
    return sample;
  sample.stack.frames =
      tally != nullptr && sample.fate != kFinished ? tally->stack : std::vector<Frame>();
  sample.stack.problem = sample.fate == kFinished ? StackProblem::kHasFinished
                         : python == nullptr      ? StackProblem::kNoAgent
                         : log == nullptr         ? StackProblem::kNoTally
                                                  : StackProblem::kInCollectives;
  return sample;
}

GroupSample GroupOf(const Rank& rank, const NodeSnapshot& node) {
  const PythonProcess* python = node.Python(rank.python);
  return {rank.id, python != nullptr ? python->group : GroupState(),
          python != nullptr || (rank.exit_code == 0 && !rank.is_running), !rank.is_running,
          rank.may_be_at_store};
}

}  // namespace

Inspection InspectionFor(const Survey& question) {
  using enum Survey::Topic;
  using enum Inspection::Stacks;
  const Survey::Topic topic = question.topic;
  return {.stacks = topic == kPulse || topic == kStacks ? kAll
                    : topic == kWaits                   ? kOfSilentRanks
                                                        : kNone,
          .is_ending = question.is_ending,
          .processes = topic == kPulse || topic == kArrivals,
          .heartbeats = topic == kPulse,
          .lookups = topic == kGroup ? 1s : 0s};
}

Survey AnswerTo(Survey question, const NodeSnapshot& node, Instant now) {
  using enum Survey::Topic;
  const Survey::Topic topic = question.topic;
  for (const Rank& rank : topic == kArrivals ? node.trees() : node.ranks()) {
    if (topic == kGroup || topic == kArrivals || topic == kRunning)
      question.groups.push_back(GroupOf(rank, node));
    if (topic == kPulse && rank.is_running) question.waits.push_back(PulseOf(rank, node, now));
    if (topic == kStacks && rank.is_running) question.waits.push_back({node.StackOf(rank)});
    if (topic != kWaits) continue;
    HangSample& sample = question.waits.emplace_back(WaitOf(rank, node, now));
    if (node.attempt.placement.nodes > kMostNodesWithWholeStacks && sample.collectives &&
        sample.collectives->waits && !sample.stack.frames.empty())
      sample.stack.frames = {InnermostOwn(sample.stack.frames)};
  }
  return question;
}

}  // namespace rankrun
