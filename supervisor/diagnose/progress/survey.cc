#include "supervisor/diagnose/progress/survey.h"

#include "supervisor/diagnose/failure/recognise.h"

namespace rankrun {

namespace {

constexpr int kMostNodesWithWholeStacks = 32;

// From its tallies, which outlast it.
void AddWait(const Rank& rank, const NodeSnapshot& node, Instant now, HangSample& sample) {
  using enum HangSample::Fate;
  const PythonProcess& python = *node.Python(rank.python);
  const TallyLog& log = *python.tallies;
  const bool has_ended = !rank.is_running || python.ended_at || python.has_finished;
  sample.state = log.StateAt(has_ended ? log.told_at() : now);
  const std::string traceback = python.failure ? python.failure->traceback : "";
  const Recognition error = traceback.empty() ? Recognition() : Recognise(traceback);
  if (python.has_finished && !python.failure) sample.fate = kFinished;
  if (!traceback.empty() && !error.is_victim()) sample.fate = kFailed;
  const std::vector<Frame>* frames = &log.latest().stack;
  if (const std::optional<PastWait>& wait = log.last_wait();
      wait && (has_ended || python.failure)) {
    const Duration since = (python.failure ? python.failure->at : log.told_at()) - wait->at;
    const bool was_waiting = since < TallyLog::kSilence;
    // NCCL's watchdog lets a rank run on for a moment before it aborts.
    if (error.is_timeout() || (was_waiting && (error.is_victim() || wait->state.IsOverdue(3s)))) {
      sample.fate = kRunning;
      frames = &wait->stack;
      (sample.state = wait->state).still_for += was_waiting ? since : 0s;
    }
  }
  // It has been asked, or signalled, for a stack that its tally lacks.
  if (node.IsSilent(rank, now) ? python.stack_at > log.latest().at
                               : frames->empty() && now - python.stack_at < 1s)
    return;
  sample.stack.frames = *frames;
  sample.stack.problem = !frames->empty()         ? StackProblem::kNone
                         : has_ended              ? StackProblem::kExited
                         : sample.state.is_silent ? StackProblem::kNoAnswer
                                                  : StackProblem::kInCollectives;
}

HangSample HangSampleOf(const Rank& rank, const NodeSnapshot& node, Instant now, bool is_any_busy) {
  // What the command does beside the ranks that it has started is progress too.
  const Rank& tree = node.rows[rank.id.slot];
  const TallyLog* log = node.TalliesOf(rank);
  const Instant quiet_at = std::max({node.attempt.started_at, rank.activity.traffic_at(),
                                     log != nullptr ? log->moved_at() : Instant()});
  const Instant active_at =
      std::max({quiet_at, rank.activity.active_at(), tree.activity.active_at()});
  HangSample sample{.stack = node.StackOf(rank),
                    .id = rank.id,
                    .quiet_for = now - quiet_at,
                    .inactive_for = now - active_at,
                    .idle_for = now - std::max({active_at, rank.activity.busy_at(),
                                                is_any_busy ? Instant() : tree.activity.busy_at()}),
                    .dump = rank.dump};
  if (tree.heartbeat_at && rank.is_running) sample.since_heartbeat = now - *tree.heartbeat_at;
  if (const GpuSample* gpu = node.gpus.GpuOf(rank.id)) sample.gpu = gpu->index;
  if (rank.exit_code == 0) sample.fate = HangSample::Fate::kFinished;
  if (log != nullptr) AddWait(rank, node, now, sample);
  if (sample.fate == HangSample::Fate::kFinished)
    sample.stack = {rank.id.rank, rank.id.host, sample.stack.pid, {}, StackProblem::kHasFinished};
  // A tracer such as gdb stops it with a state of its own.
  sample.is_in_debugger =
      rank.is_running && (IsInDebugger(sample.stack.frames) || rank.sample.state == 't');
  if (node.attempt.placement.nodes > kMostNodesWithWholeStacks && !sample.state.calls.empty() &&
      !sample.stack.frames.empty())
    sample.stack.frames = {InnermostOwn(sample.stack.frames)};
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
  return {.stacks = topic == kStacks  ? kAll
                    : topic <= kWaits ? kOfSilentRanks
                                      : kNone,
          .is_ending = question.is_ending,
          .processes = topic == kPulse || topic == kArrivals,
          .heartbeats = topic == kPulse,
          .dumps = topic <= kWaits && !question.is_ending,
          .lookups = topic == kGroup ? 1s : 0s};
}

Survey AnswerTo(Survey question, const NodeSnapshot& node, Instant now) {
  using enum Survey::Topic;
  const Survey::Topic topic = question.topic;
  const bool is_any_busy = std::ranges::any_of(
      node.ranks(), [](const Rank& one) { return one.is_running && one.activity.is_busy(); });
  for (const Rank& rank : topic == kArrivals ? node.trees() : node.ranks()) {
    if (topic == kGroup || topic == kArrivals || topic == kRunning)
      question.groups.push_back(GroupOf(rank, node));
    if (topic <= kWaits) question.waits.push_back(HangSampleOf(rank, node, now, is_any_busy));
    if (topic == kStacks && rank.is_running) question.waits.push_back({node.StackOf(rank)});
  }
  return question;
}

}  // namespace rankrun
