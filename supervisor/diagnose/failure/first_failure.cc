#include "supervisor/diagnose/failure/first_failure.h"

#include <csignal>

#include "base/text.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/fellows.h"
#include "supervisor/diagnose/failure/recognise.h"
#include "supervisor/model/traceback.h"

namespace rankrun {

namespace {

// A death is heard of after its sockets have closed, and so perhaps after its victim has failed.
constexpr Duration kSameMoment = 50ms;
constexpr Duration kTimeToNoticeWorker = 10s;

void AddWordsOf(const auto& is_writer, const StderrLines& said, Instant end, FailureFacts& facts) {
  StderrLines own;
  std::ranges::copy_if(said, std::back_inserter(own),
                       [&](const StderrLine& line) { return is_writer(line.pid); });
  AddLastWords(own, end, facts);
}

FailureFacts FailureOf(const PythonProcess& process, const StderrLines& said, Instant now) {
  FailureFacts facts{.traceback = process.crash, .status = process.status};
  const bool has_crashed = !process.crash.empty();
  // If it has left by an exception or sys.exit, no line is recent enough to say more than that.
  AddWordsOf([&](pid_t pid) { return pid == process.pid; }, said,
             process.failure && !has_crashed ? now + 1h : process.ended_at.value_or(now), facts);
  // NCCL's watchdog, and the destructors of a broken context, abort a rank that is on its way out.
  if (!process.failure ||
      (has_crashed && (process.failure->traceback.empty() || process.failure->is_unwinding)))
    return facts;
  facts.crashed_after_exception = has_crashed;
  facts.may_be_caught = process.failure->is_unwinding;
  facts.traceback = process.failure->traceback;
  facts.shared_file = process.failure->shared_file;
  facts.existing_path = process.failure->existing_path;
  facts.raised_at = process.failure->at;
  facts.exit_code = process.failure->exit_code;
  facts.write = process.failure->write;
  facts.dead_loader = process.failure->dead_loader;
  facts.was_forming_group =
      process.group.is_forming() && Contains(facts.traceback, "in init_process_group");
  return facts;
}

bool LeftNoWord(const FailureFacts& facts) { return facts.traceback.empty() && !facts.exit_code; }

std::optional<FinishedRank> FirstFinishedPeer(const NodeSnapshot& node, const RankId& failed) {
  std::optional<FinishedRank> first;
  for (const Rank& rank : node.started_by_command()) {
    const PythonProcess& process = node.pythons.at(rank.python);
    const bool is_done =
        (process.status && process.status->ok()) || (process.has_finished && !process.failure);
    const std::optional<Instant> left_at = process.left_at ? process.left_at : process.ended_at;
    if (is_done && left_at && rank.id != failed && (!first || *left_at < first->left_at))
      first = {rank.id, *left_at};
  }
  return first;
}

std::optional<FailureFacts> FirstInnerFailure(const NodeSnapshot& node, Instant command_ended_at,
                                              const StderrLines& said) {
  const bool has_victims = std::ranges::any_of(node.started_by_command(), [&](const Rank& rank) {
    return BlamesPeer(FailureOf(node.pythons.at(rank.python), said, command_ended_at));
  });
  Instant last_ended_at;
  std::vector<FailureFacts> failures;
  for (const Rank& rank : node.started_by_command()) {
    const PythonProcess& process = node.pythons.at(rank.python);
    last_ended_at = std::max(last_ended_at, process.ended_at.value_or(command_ended_at));
    const std::optional<Instant> failed_at = FailedAt(process, has_victims);
    if (!failed_at) continue;
    FailureFacts& facts = failures.emplace_back(FailureOf(process, said, command_ended_at));
    facts.id = rank.id;
    facts.world_size =
        std::max<int>(process.group.world_size, static_cast<int>(node.started_by_command().size()));
    // What happened to it after its exception is its launcher's doing.
    facts.status = facts.raised_at == failed_at
                       ? std::optional(ExitStatus{.code = *facts.exit_code})
                       : process.status;
    facts.raised_at = failed_at;
  }
  if (failures.empty() || command_ended_at - last_ended_at > kFailureIsStaleAfter)
    return std::nullopt;
  // One that died silently well after another had failed was most likely ended for that.
  const Instant first_at =
      *std::ranges::min_element(failures, {}, &FailureFacts::raised_at)->raised_at;
  std::erase_if(failures, [&](const FailureFacts& one) {
    return LeftNoWord(one) && *one.raised_at > first_at + kSameMoment;
  });
  FailureFacts first = *std::ranges::min_element(failures, {}, [&](const FailureFacts& one) {
    // One whose status is lost may have been stopped too, so another's own error says more.
    const bool may_be_stopped = LeftNoWord(one) && !one.status && *one.raised_at > first_at;
    // Their launcher stops the rest once one has failed, and that must not outrank a victim.
    return std::tuple(LeftNoWord(one) && one.status.value_or(ExitStatus()).signal == SIGTERM,
                      BlamesPeer(one), one.may_be_caught, may_be_stopped, *one.raised_at);
  });
  first.finished = FirstFinishedPeer(node, first.id);
  std::vector<const FailureFacts*> all;
  all.reserve(failures.size());
  for (const FailureFacts& one : failures) all.push_back(&one);
  first.fellows = FellowsOf(first, all);
  return first;
}

FailureFacts OwnFailure(const NodeSnapshot& node, const event::RankExited& exited,
                        const StderrLines& said) {
  const Rank& row = node.rows.at(exited.rank);
  const RankId& tree = row.id;
  FailureFacts latest;
  for (const auto& [number, process] : node.pythons) {
    if (process.slot != exited.rank || process.parent != 0) continue;
    // A wrapper script may go on after the Python that was the rank, until we stop it.
    const bool was_rank = number == row.python && process.group.joins > 0 &&
                          exited.at - process.ended_at.value_or(exited.at) < kFailureIsStaleAfter;
    const bool is_stopped = exited.status.signal == SIGKILL || exited.status.signal == SIGTERM;
    if (!process.crash.empty()) {
      // A process can survive such a signal by handling it.
      const bool has_died = was_rank && process.pid != tree.pid && process.ended_at;
      if (is_stopped && !has_died) continue;
      latest = FailureOf(process, said, exited.at);
      latest.was_doomed = is_stopped;
      if (is_stopped && !latest.raised_at) latest.raised_at = process.ended_at;
    } else if (process.failure) {
      const bool is_recent = exited.at - process.failure->at <= kFailureIsStaleAfter;
      const bool is_doomed =
          process.failure->is_unwinding
              ? exited.status.signal == SIGTERM &&
                    (is_recent || process.group.stage != GroupState::Stage::kLeft)
              : process.failure->is_uncaught && (process.pid == tree.pid || was_rank);
      if (!is_doomed && (exited.status.signal != 0 || !is_recent)) continue;
      if (process.failure->at >= latest.raised_at)
        (latest = FailureOf(process, said, exited.at)).was_doomed = is_doomed;
    }
  }
  latest.status = exited.status;
  // No Python has told of it. The words of a Python's helpers are theirs, but a wrapper script's
  // program speaks for it.
  if (LeftNoWord(latest)) {
    const pid_t python = row.startup.top_python;
    const auto is_its = [&](pid_t pid) { return python == 0 || pid == python || pid == tree.pid; };
    AddWordsOf(is_its, said, exited.at, latest);
  }
  latest.id = tree;
  latest.world_size = node.attempt.placement.world_size;

  return latest;
}

bool IsCauseOf(const PythonProcess& worker, const FailureFacts& facts) {
  if (NamesWorker(facts.traceback, worker.loader_pid)) return true;
  // One that has not ended yet is still dumping its core.
  return worker.slot == facts.id.slot && Recognise(facts).Is("lost_batch") &&
         (!worker.ended_at || *worker.ended_at + kTimeToNoticeWorker > facts.raised_at);
}

CrashedLoader CrashOf(const PythonProcess& worker) {
  std::vector<Frame> frames = ParseFrames(worker.crash);
  // A forked worker still has the frames of its rank below its own.
  frames.erase(std::ranges::find(frames, "_worker_loop", &Frame::function), frames.end());
  return {worker.loader_index.value_or(0), worker.pid,
          ReplaceAll(Split(worker.crash, '\n').front(), kCrashMark, ""), std::move(frames)};
}

}  // namespace

FailureFacts FactsFromAgents(const NodeSnapshot& node, const event::RankExited& exited,
                             const StderrLines& said) {
  FailureFacts facts = OwnFailure(node, exited, said);
  // If the launcher of the ranks failed first, their deaths are its doing.
  if (const std::optional<FailureFacts> of_rank = FirstInnerFailure(node, exited.at, said);
      of_rank && (!facts.raised_at || facts.raised_at >= of_rank->raised_at || BlamesPeer(facts)))
    facts = *of_rank;
  for (const auto& [number, process] : node.pythons) {
    if (process.loader_index && !process.crash.empty() && IsCauseOf(process, facts))
      facts.crashed_loader = CrashOf(process);
  }
  facts.shell_code = exited.status.shell_code();
  facts.dead_keeper = exited.facts.dead_keeper;
  facts.has_peers_on_other_nodes = node.attempt.placement.nodes > 1;
  return facts;
}

std::string ErrorBeforeFinishing(const PythonProcess& process, const StderrLines& said,
                                 Instant now) {
  const FailureFacts facts = FailureOf(process, said, now);
  if (facts.has_exception()) return ErrorLineOf(facts.traceback);
  // It has caught one, and the last that it wrote was its traceback.
  const std::vector<std::string>& lines = facts.last_lines;
  const bool has_frame = std::ranges::any_of(
      lines, [](const std::string& line) { return line.starts_with("File \""); });
  return has_frame && Contains(lines.back(), "Error") ? lines.back() : "";
}

bool MayNameCulpritYet(const NodeSnapshot& node, const FailureFacts& facts) {
  const auto may_fail = [&](const Rank& rank) {
    return !node.pythons.at(rank.python).ended_at && !node.pythons.at(rank.python).failure;
  };
  return std::ranges::any_of(node.started_by_command(), may_fail) && BlamesPeer(facts);
}

// Ranks start apart, by up to about the time that starting takes. Collectives then keep them in
// step.
Duration TimeForPeersToFail(const NodeSnapshot& node, const FailureFacts& facts) {
  const auto may_fail = [&](const Rank& rank) {
    const PythonProcess* python = node.Python(rank.python);
    return rank.id.row != facts.id.row && rank.is_running &&
           (python == nullptr || !python->failure);
  };
  if (!facts.has_exception() || !facts.raised_at || !node.attempt.is_steady || BlamesPeer(facts) ||
      node.plan.counters.restarts < node.plan.max_restarts ||
      std::ranges::none_of(node.trees(), may_fail))
    return 0s;
  return std::min<Duration>(100ms + 2 * (*facts.raised_at - node.attempt.started_at), 1s);
}

}  // namespace rankrun
