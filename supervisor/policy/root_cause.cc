#include "supervisor/policy/root_cause.h"

#include <algorithm>
#include <csignal>
#include <span>
#include <tuple>

#include "base/exit_codes.h"
#include "base/text.h"
#include "signals/names.h"
#include "supervisor/policy/traceback.h"

namespace rankrun {
namespace {

// From gloo, NCCL and the store's client.
constexpr std::string_view kLostPeerPhrases[] = {
    "Connection closed by peer", "Connection reset by peer", "remote process exited",
    "ncclRemoteError",           "DistNetworkError",         "Gloo connectFullMesh failed"};

// From gloo, monitored_barrier, Work.wait and NCCL with TORCH_NCCL_BLOCKING_WAIT.
constexpr std::string_view kTimeoutPhrases[] = {
    "operation to complete", "failed to pass monitoredBarrier", "timed out in monitoredBarrier",
    "Operation timed out!", "caught collective operation timeout"};

// Only the last exception counts, and only if it is PyTorch's: a download can be reset too.
bool EndsWithAnyOf(std::string_view traceback, std::span<const std::string_view> phrases) {
  const std::string_view last =
      traceback.substr(Contains(traceback, "\n  File ") ? traceback.rfind("\n  File ") : 0);
  return (Contains(last, "RuntimeError") || Contains(last, "torch.distributed.")) &&
         std::ranges::any_of(phrases, [&](std::string_view one) { return Contains(last, one); });
}

bool EndedByUs(const RankHistory& rank) {
  const event::RankExited& end = *rank.end;
  if (!rank.first_signalled_at || end.at <= *rank.first_signalled_at) return false;
  // A large process takes seconds to die, so a SIGKILL that we did not send is older than ours.
  return end.status.signal != SIGKILL || rank.signals_sent.contains(SIGKILL);
}

std::optional<Instant> FailedAt(const RankHistory& rank) {
  if (!rank.end || rank.end->status.ok()) return std::nullopt;
  const Evidence& evidence = rank.end->evidence;
  const Instant failed_at = std::min(evidence.raised_at.value_or(Instant::max()), rank.end->at);
  if (!EndedByUs(rank)) return failed_at;
  // It was on its way out when we stopped it. If it then left by itself, its status says so too.
  const bool was_leaving = evidence.raised_at && failed_at < rank.first_signalled_at &&
                           (evidence.was_doomed || rank.end->status.code == evidence.exit_code);
  return was_leaving ? std::optional(failed_at) : std::nullopt;
}

std::optional<Detail> AdviceOn(int signal) {
  switch (signal) {
    case SIGKILL:
      return Detail{"why", "rankrun did not send it; another process or the kernel did"};
    case SIGSEGV:
    case SIGILL:
    case SIGFPE:
      return Detail{"why", "native code crashed, often an extension built for another version"};
    case SIGABRT:
      return Detail{"why", "native code gave up; its own message should be above"};
    case SIGPIPE:
      return Detail{"why", "it wrote to a pipe or socket whose reader had gone"};
    case SIGXCPU:
    case SIGXFSZ:
      return Detail{"why", "it reached a limit on CPU time or file size; see ulimit -a"};
    case SIGUSR1:
    case SIGUSR2:
      return Detail{"why", fmt::format("it has no handler for {}", SignalName(signal))};
    default:
      return std::nullopt;
  }
}

std::vector<Detail> ExplainLostWorker(const Evidence& evidence) {
  if (const std::optional<DeadLoader>& dead = evidence.dead_loader) {
    const int signal = dead->status.signal;
    std::vector<Detail> lines = {
        {"worker",
         fmt::format("the loader worker with pid {} {}", dead->pid,
                     signal != 0 ? "was killed by " + SignalName(signal)
                                 : fmt::format("exited with status {}", dead->status.code))}};
    if (const std::optional<Detail> advice = AdviceOn(signal)) lines.push_back(*advice);
    return lines;
  }
  if (!LostWorkerMidBatch(evidence.traceback)) return {};
  return {{"why",
           "a loader worker did not hand over its batch: it was killed or exited, or its temp "
           "folder was removed"}};
}

Cause Describe(const RankHistory& rank, Instant failed_at, Instant started_at) {
  const event::RankExited& end = *rank.end;
  Cause cause{.exit_code = end.status.shell_code(),
              .local_rank = end.rank,
              .pid = rank.pid,
              .after = std::max(failed_at - started_at, Duration::zero()),
              .details = end.evidence.details,
              .traceback = end.evidence.traceback};
  const std::optional<InnerFailure>& inner = end.evidence.inner;
  const ExitStatus status = inner ? inner->status.value_or(ExitStatus()) : end.status;
  if (end.evidence.kind && !EndedByUs(rank)) {
    cause.kind = *end.evidence.kind;
    cause.what = end.evidence.what;
    if (cause.kind == CauseKind::kRssBudget) cause.exit_code = kExitOutOfMemory;
  } else if (end.status.signal != 0 && EndedByUs(rank)) {
    cause.exit_code = 1;  // what Python would have left with, had it not been stopped on its way
    cause.what = "raised an exception";
  } else if (status.signal != 0) {
    cause.kind = CauseKind::kSignal;
    cause.what = "was killed by " + SignalName(status.signal);
    const std::optional<Detail> advice = AdviceOn(status.signal);
    if (advice && cause.details.empty()) cause.details.push_back(*advice);
  } else {
    cause.what = status.ok() ? (cause.traceback.empty()
                                    ? "ended without an exception, as by a signal or os._exit"
                                    : "crashed")
                             : fmt::format("exited with status {}", status.code);
  }
  if (cause.details.empty()) cause.details = ExplainLostWorker(end.evidence);
  return OfInnerRank(std::move(cause), inner ? std::optional(inner->rank) : std::nullopt);
}

void ExplainLostPeer(Cause& cause) {
  if (!cause.details.empty()) return;  // more is known
  if (Contains(cause.traceback, "in init_process_group"))
    return cause.details.push_back(
        {"why", "its process group never formed: not all ranks reached the store and each other"});
  if (IsCollectiveTimeout(cause.traceback))
    return cause.details.push_back(
        {"why", "it timed out waiting for a peer, so it is probably a victim"});
  // That is a store's error, and the script may have stores that no peer serves.
  cause.lost_connection = !Contains(ErrorLineOf(cause.traceback), "DistNetworkError");
  cause.details.push_back(
      {"why", "it lost a peer, so it is probably a victim: another rank closed its connections"});
}

}  // namespace

bool LostWorkerMidBatch(std::string_view traceback) {
  const std::string_view error = Split(traceback, '\n').back();
  return Contains(traceback, ", in _try_get_data\n") &&
         Contains(traceback, ", in rebuild_storage_fd\n") &&
         (error.starts_with("Connection") || error.starts_with("EOFError") ||
          error.starts_with("BrokenPipeError") || error.starts_with("FileNotFoundError"));
}

bool SaysHelperWasKilled(const event::RankExited& exited) {
  if (const auto& dead = exited.evidence.dead_loader) return dead->status.signal == SIGKILL;
  return LostWorkerMidBatch(exited.evidence.traceback) ||
         (exited.status.code == ExitCodeForSignal(SIGKILL) && !exited.evidence.inner) ||
         Contains(exited.evidence.traceback, "signal: Killed") ||
         Contains(exited.evidence.traceback, "SIGKILL");
}

bool IsCollectiveTimeout(std::string_view traceback) {
  return EndsWithAnyOf(traceback, kTimeoutPhrases) && !Contains(traceback, "in init_process_group");
}

bool BlamesPeer(const Evidence& evidence) {
  return evidence.waited_for_peers || EndsWithAnyOf(evidence.traceback, kLostPeerPhrases) ||
         IsCollectiveTimeout(evidence.traceback);
}

std::optional<Cause> FindRootCause(const std::vector<RankHistory>& ranks, Instant started_at) {
  const RankHistory* first = nullptr;
  std::tuple<bool, Instant> first_order;
  for (const RankHistory& rank : ranks) {
    if (const auto& failure = rank.start_failure) {
      return Cause{.exit_code = failure->exit_code,
                   .local_rank = failure->rank,
                   .what = "could not be started: " + failure->reason,
                   .retry_is_futile = failure->exit_code != kExitLauncherFailed};
    }
    const std::optional<Instant> failed_at =
        rank.kill_cause ? rank.first_signalled_at : FailedAt(rank);
    if (!failed_at) continue;
    const std::tuple order(
        rank.kill_cause ? rank.kill_cause->blames_peer : BlamesPeer(rank.end->evidence),
        *failed_at);
    if (first == nullptr || order < first_order) {
      first = &rank;
      first_order = order;
    }
  }
  if (first == nullptr) return std::nullopt;
  if (first->kill_cause) return first->kill_cause;
  const auto [blames_peer, failed_at] = first_order;
  Cause cause = Describe(*first, failed_at, started_at);
  cause.blames_peer = blames_peer;
  if (blames_peer) ExplainLostPeer(cause);
  return cause;
}

std::optional<Cause> FindFirstFinished(const std::vector<RankHistory>& ranks, Instant started_at) {
  std::optional<Cause> first;
  const auto consider = [&](Cause cause, Instant left_at) {
    cause.after = left_at - started_at;
    if (!first || cause.after < first->after) first = std::move(cause);
  };
  for (const RankHistory& rank : ranks) {
    if (!rank.end) continue;
    const Evidence& evidence = rank.end->evidence;
    if (evidence.inner && evidence.inner->finished_peer) {
      const FinishedRank& inner = *evidence.inner->finished_peer;
      consider(OfInnerRank({}, inner.rank), inner.left_at);
    } else if (rank.end->status.ok() && !EndedByUs(rank)) {
      consider({.local_rank = rank.end->rank, .pid = rank.pid},
               evidence.left_at.value_or(rank.end->at));
    }
  }
  return first;
}

Cause BlameEarlyExit(const Cause& failure, const Cause& finished) {
  // Its sockets may close before anything else shows that it is leaving.
  if (!failure.lost_connection || finished.after > failure.after.value_or(0s) + 1s) return failure;
  const std::string place = PlaceIn(failure.traceback);
  Cause cause = finished;
  cause.exit_code = failure.exit_code;
  cause.what = "exited with status 0 before its peers were done,";
  cause.details = {{"others", fmt::format("rank {} then lost its connection to a peer{}{}, and {}",
                                          failure.rank.value_or(0), place.empty() ? "" : " at ",
                                          place, failure.what)},
                   {"why", "the ranks may disagree on how many steps there are"}};
  return cause;
}

}  // namespace rankrun
