#include "supervisor/diagnose/failure/explain.h"

#include <csignal>

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/diagnose/failure/cuda_oom.h"
#include "supervisor/diagnose/failure/errors.h"
#include "supervisor/model/traceback.h"

namespace rankrun {

namespace {

// Those that say something of the cause by themselves.
constexpr int kTellingSignals[] = {SIGKILL, SIGSEGV, SIGILL,  SIGFPE,  SIGABRT,
                                   SIGPIPE, SIGXCPU, SIGXFSZ, SIGUSR1, SIGUSR2};

bool IsTelling(int signal) { return std::ranges::count(kTellingSignals, signal) > 0; }

Ending EndingOf(const FailureFacts& facts) {
  using enum Ending::Kind;
  if (facts.was_ended_by_rankrun) return {kRaised};
  if (!facts.status || facts.status->ok()) return {facts.traceback.empty() ? kVanished : kCrashed};
  return {facts.status->signal != 0 ? kSignalled : kExited, *facts.status};
}

std::optional<Fact> ExplainMeeting(const FailureFacts& facts) {
  const std::optional<UnreachablePeer> peer = FindUnreachablePeer(facts.traceback);
  // NCCL connects only in the first collective.
  if (!facts.was_forming_group)
    return peer && peer->by_nccl && facts.has_peers_on_other_nodes ? std::optional<Fact>(*peer)
                                                                   : std::nullopt;
  if (!facts.group) return std::nullopt;
  GroupProblem problem = *facts.group;
  if (problem.has_many_hosts && problem.kind == GroupProblem::Kind::kUnexplained)
    problem.peer = peer;
  return problem.peer || problem.is_certain() || IsFailureToMeet(facts.traceback)
             ? std::optional<Fact>(problem)
             : std::nullopt;
}

std::optional<ShmUse> ExplainBusError(const FailureFacts& facts) {
  const std::string& text = facts.traceback;
  const bool is_bus_error =
      facts.shell_code == ExitCodeForSignal(SIGBUS) || Contains(text, "Bus error");
  const bool names_shm =
      Contains(text, "No space left on device") &&
      (Contains(text, "/torch_") || Contains(text, "/dev/shm") || Contains(text, "SemLock("));
  if (!facts.shm || (!is_bus_error && !names_shm)) return std::nullopt;
  const auto [size, free, unused] = *facts.shm;
  return ShmUse{size, free, names_shm || free <= std::min(size / 10, 1 * kGiB)};
}

LostPeer HowPeerWasLost(std::string_view traceback) {
  using enum LostPeer::Kind;
  if (Contains(traceback, "in init_process_group")) return {kNeverMet};
  if (IsCollectiveTimeout(traceback)) return {kTimedOut};
  return {Contains(ErrorLineOf(traceback), "DistNetworkError") ? kStore : kConnection};
}

}  // namespace

Cause Explain(const FailureFacts& facts) {
  const Ending ending = EndingOf(facts);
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
  if (is_open()) add(ExplainMeeting(facts));
  add(facts.crashed_loader);
  add(ExplainBusError(facts));
  if (is_open() && facts.write &&
      (facts.write->error != FailedWrite::Error::kUnknown || !facts.write->path.empty()))
    add(facts.write);
  add(facts.timer);
  if (is_open() && facts.oom_kill && !facts.was_ended_by_rankrun) {
    add(facts.oom_kill);
    cause.kind = facts.oom_kill->by_budget ? CauseKind::kRssBudget : CauseKind::kOom;
    if (facts.oom_kill->by_budget) cause.exit_code = kExitOutOfMemory;
  }
  if (is_open() && IsTelling(ending.status.signal))
    cause.facts.emplace_back(BareSignal{ending.status.signal});
  if (is_open() && facts.dead_loader) {
    add(facts.dead_loader);
    if (const int signal = facts.dead_loader->status.signal; IsTelling(signal))
      cause.facts.emplace_back(BareSignal{signal});
  }
  if (is_open() && LostWorkerMidBatch(facts.traceback)) cause.facts.emplace_back(LostBatch{});
  if (is_open() && cause.blames_peer) cause.facts.emplace_back(HowPeerWasLost(facts.traceback));
  if (facts.is_disk_stuck && facts.traceback.empty()) cause.facts.emplace_back(UnreadTraceback{});
  return cause;
}

bool BlamesPeer(const FailureFacts& facts) {
  return facts.waited_for_peers || IsLossOfPeer(facts.traceback) ||
         (facts.was_forming_group && IsFailureToMeet(facts.traceback));
}

Sigkill SigkillIn(const FailureFacts& facts) {
  if (facts.status ? facts.status->signal == SIGKILL : facts.traceback.empty())
    return Sigkill::kOfRank;
  // As a shell, a DataLoader or multiprocessing tells of it.
  const bool tells_of_helper =
      facts.dead_loader
          ? facts.dead_loader->status.signal == SIGKILL
          : LostWorkerMidBatch(facts.traceback) ||
                (facts.id.is_tree() && facts.shell_code == ExitCodeForSignal(SIGKILL)) ||
                Contains(facts.traceback, "signal: Killed") || Contains(facts.traceback, "SIGKILL");
  return tells_of_helper ? Sigkill::kOfHelper : Sigkill::kNone;
}

}  // namespace rankrun
