#include "supervisor/diagnose/failure/explain.h"

#include <csignal>

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/diagnose/failure/cuda_oom.h"
#include "supervisor/diagnose/failure/recognise.h"
#include "supervisor/model/traceback.h"

namespace rankrun {

namespace {

// Those that say something of the cause by themselves.
constexpr int kTellingSignals[] = {SIGKILL, SIGSEGV, SIGILL,  SIGFPE,  SIGABRT,
                                   SIGPIPE, SIGXCPU, SIGXFSZ, SIGUSR1, SIGUSR2};

bool IsTelling(int signal) { return std::ranges::count(kTellingSignals, signal) > 0; }

Ending EndingOf(const FailureFacts& facts) {
  using enum Ending::Kind;
  if (facts.was_ended_by_rankrun)
    return {facts.traceback.starts_with(kCrashMark) ? kCrashed : kRaised, {}, facts.may_be_caught};
  if (facts.crashed_after_exception) return {kRaised, facts.status.value_or(ExitStatus())};
  if (facts.is_from_log && !facts.status) return {facts.has_exception() ? kRaised : kCrashed};
  if (!facts.status || facts.status->ok()) return {facts.traceback.empty() ? kVanished : kCrashed};
  Ending ending{facts.status->signal != 0 ? kSignalled : kExited, *facts.status};
  if (const int signal = facts.shell_code - ExitCodeForSignal(0);
      !facts.is_from_log && facts.shell_code != facts.status->shell_code() && IsTelling(signal))
    ending.command_signal = signal;
  return ending;
}

std::optional<Fact> ExplainMeeting(const FailureFacts& facts, const Recognition& known) {
  const std::optional<UnreachablePeer> peer = FindUnreachablePeer(facts.traceback);
  // NCCL connects only in the first collective.
  if (!facts.was_forming_group)
    return peer && peer->by_nccl && facts.has_peers_on_other_nodes ? std::optional<Fact>(*peer)
                                                                   : std::nullopt;
  if (!facts.group) return std::nullopt;
  GroupProblem problem = *facts.group;
  if (problem.has_many_hosts && problem.kind == GroupProblem::Kind::kUnexplained)
    problem.peer = peer;
  return problem.peer || problem.is_certain() || known.Is("never_met")
             ? std::optional<Fact>(problem)
             : std::nullopt;
}

std::optional<ShmUse> ExplainBusError(const FailureFacts& facts, const Recognition& known) {
  const bool is_bus_error =
      facts.shell_code == ExitCodeForSignal(SIGBUS) || Contains(facts.traceback, "Bus error");
  const bool names_shm = (known.Is("shm_full") || known.Is("shm_full_for_locks")) &&
                         Contains(known.line, "No space left on device");
  if (!facts.shm || (!is_bus_error && !names_shm)) return std::nullopt;
  const auto [size, free, unused] = *facts.shm;
  return ShmUse{size, free, names_shm || free <= std::min(size / 10, 1 * kGiB)};
}

// What was seen beside the message, where that says more than its row.
std::optional<Fact> RefinementOf(const FailureFacts& facts, const Recognition& known) {
  if (known.Is("already_exists") && facts.existing) return *facts.existing;
  if (known.Is("garbled_data") && facts.shared_file) return *facts.shared_file;
  const std::optional<GpuLayout>& layout = facts.gpu_layout;
  if (!layout) return std::nullopt;
  const bool is_crowded = layout->ranks > layout->visible_gpus;
  const bool shares = std::ranges::any_of(layout->ranks_by_gpu,
                                          [](const auto& gpu) { return gpu.second.size() > 1; });
  const bool explains = known.Is("duplicate_gpu")
                            ? is_crowded || shares
                            : known.Is("invalid_ordinal") && (is_crowded || !shares);
  return explains ? std::optional<Fact>(*layout) : std::nullopt;
}

Recognised FactOf(const Recognition& known, const FailureFacts& facts, bool is_explained) {
  const size_t at = std::min(facts.traceback.rfind(known.line), facts.traceback.size());
  const bool is_last = facts.traceback.find("\nDuring handling", at) == std::string::npos;
  const bool is_in_sight =
      facts.has_exception() && !known.is_gpu_fault() && is_last &&
      (known.row->why.empty() || known.line.starts_with(ErrorLineOf(facts.traceback)));
  // A `finally` may meet the fault again.
  const size_t first_error = facts.traceback.find("CUDA error");
  const bool is_late = known.is_gpu_fault() && known.row->of != FailureClass::kNode;
  return {std::string(known.row->name), is_in_sight ? "" : GistOf(known.line),
          is_late ? PlaceIn(facts.traceback.substr(
                        0, facts.traceback.find("\nDuring handling", first_error)))
                  : "",
          is_explained, facts.blocks_launches};
}

std::optional<LastWords> WordsOf(const FailureFacts& facts, const Ending& ending) {
  if (facts.last_lines.empty() || facts.has_exception() || facts.has_stderr_as_traceback ||
      ending.status.signal == SIGKILL || ending.status.signal == SIGTERM)
    return std::nullopt;
  return LastWords{facts.last_lines};
}

}  // namespace

Cause Explain(const FailureFacts& facts) {
  const Ending ending = EndingOf(facts);
  const Recognition known = Recognise(facts);
  Cause cause{
      .kind = ending.kind == Ending::Kind::kSignalled ? CauseKind::kSignal : CauseKind::kExit,
      // 1 is what Python would have left with, had it not been stopped on its way.
      .exit_code = facts.was_ended_by_rankrun ? 1 : facts.shell_code,
      .rank = facts.id,
      .facts = {ending},
      .traceback = facts.traceback,
      .blames_peer = BlamesPeer(facts)};
  const auto add = [&](const auto& fact) {
    if (fact) cause.facts.emplace_back(*fact);
  };
  // From the surest to the most general. Those under this test speak only if nothing before has.
  const auto is_open = [&] { return cause.facts.size() == 1; };
  add(facts.dead_keeper);
  if (is_open() && facts.gpu) add(Diagnose(*facts.gpu));
  if (is_open()) add(ExplainMeeting(facts, known));
  if (is_open()) add(RefinementOf(facts, known));
  add(facts.crashed_loader);
  add(ExplainBusError(facts, known));
  if (is_open() && facts.write &&
      (facts.write->error != FailedWrite::Error::kUnknown || !facts.write->path.empty()))
    add(facts.write);
  add(facts.timer);
  if (is_open() && facts.oom_kill && !facts.was_ended_by_rankrun) {
    add(facts.oom_kill);
    cause.kind = facts.oom_kill->by_budget ? CauseKind::kRssBudget : CauseKind::kOom;
    if (facts.oom_kill->by_budget) cause.exit_code = kExitOutOfMemory;
  }
  if (is_open() && facts.dead_loader) {
    add(facts.dead_loader);
    if (const int signal = facts.dead_loader->status.signal; IsTelling(signal))
      cause.facts.emplace_back(BareSignal{signal});
  }
  const bool is_explained = !is_open();
  if (known.row != nullptr) {
    cause.facts.insert(cause.facts.begin() + 1, FactOf(known, facts, is_explained));
    if (known.is_gpu_fault()) add(facts.own_gpu);
    // A native thread has aborted it, and the stack of that has no frames.
    if (facts.traceback.starts_with(kCrashMark) && PlaceIn(facts.traceback).empty())
      cause.traceback.clear();
  } else if (!is_explained) {
    add(WordsOf(facts, ending));
  }
  if (!is_explained && (known.row == nullptr || known.row->why.empty()) &&
      ending.kind == Ending::Kind::kSignalled && IsTelling(ending.status.signal))
    cause.facts.emplace_back(BareSignal{ending.status.signal, facts.is_from_log});
  if (const auto* group = cause.Find<GroupProblem>(); group != nullptr && group->has_culprit())
    cause.rank = group->example.id;
  add(facts.fellows);
  if (facts.is_disk_stuck && facts.traceback.empty()) cause.facts.emplace_back(UnreadTraceback{});
  return cause;
}

bool BlamesPeer(const FailureFacts& facts) {
  return facts.waited_for_peers || Recognise(facts).is_victim();
}

Sigkill SigkillIn(const FailureFacts& facts) {
  if (facts.status ? facts.status->signal == SIGKILL : facts.traceback.empty())
    return Sigkill::kOfRank;
  // As a shell, a DataLoader or multiprocessing tells of it.
  const Recognition known = Recognise(facts);
  const bool tells_of_helper =
      facts.dead_loader
          ? facts.dead_loader->status.signal == SIGKILL
          : known.Is("lost_batch") || known.Is("worker_killed") ||
                (facts.id.is_tree() && facts.shell_code == ExitCodeForSignal(SIGKILL)) ||
                Contains(facts.traceback, "SIGKILL");
  return tells_of_helper ? Sigkill::kOfHelper : Sigkill::kNone;
}

}  // namespace rankrun
