#include <csignal>

#include "base/result.h"
#include "base/text.h"
#include "signals/names.h"
#include "supervisor/report/stack_format.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

constexpr Bytes kSmallShm = 128 * kMiB;
constexpr const char* kEnlarge =
    "give the container more (docker run --shm-size=8g, or a Memory emptyDir in Kubernetes)";

// With the function and the source.
std::string WholePlaceOf(const std::vector<Frame>& frames) {
  const Frame& frame = InnermostOwn(frames);
  return fmt::format("{}:{} in {}{}", frame.file, frame.line, frame.function,
                     frame.source.empty() ? "" : ": " + frame.source);
}

std::string FateOf(ExitStatus status) {
  return status.signal != 0 ? "was killed by " + SignalName(status.signal)
                            : fmt::format("exited with status {}", status.code);
}

std::string FateOf(const Ending& ending) {
  using enum Ending::Kind;
  return ending.kind == kRaised     ? "raised an exception"
         : ending.kind == kCrashed  ? "crashed"
         : ending.kind == kVanished ? "ended without an exception, as by a signal or os._exit"
                                    : FateOf(ending.status);
}

std::string MeaningOfSignal(int signal) {
  switch (signal) {
    case SIGKILL:
      return "rankrun did not send it; another process or the kernel did";
    case SIGABRT:
      return "native code gave up; its own message should be above";
    case SIGPIPE:
      return "it wrote to a pipe or socket whose reader had gone";
    case SIGXCPU:
    case SIGXFSZ:
      return "it reached a limit on CPU time or file size; see ulimit -a";
    case SIGUSR1:
    case SIGUSR2:
      return "it has no handler for " + SignalName(signal);
    default:
      return "native code crashed, often an extension built for another version";
  }
}

}  // namespace

void Word(const Ending& fact, Account& account) { account.what = FateOf(fact); }

void Word(const BareSignal& fact, Account& account) {
  account.Add("why", MeaningOfSignal(fact.signal));
}

void Word(const NotStarted& fact, Account& account) {
  account.what = "could not be started: " + fact.reason;
}

void Word(const DeadKeeper& fact, Account& account) {
  account.Add("why", fmt::format("its keeper (rr-keeper) {}, and a rank never outlives that",
                                 FateOf(fact.status)));
}

void Word(const CrashedLoader& fact, Account& account) {
  account.Add("worker", fmt::format("loader worker {} (pid {}) crashed with {}{}", fact.index,
                                    fact.pid, Quoted(fact.fault),
                                    fact.frames.empty() ? "" : " at " + WholePlaceOf(fact.frames)));
  if (fact.frames.empty()) return;
  account.traceback = fmt::format("Stack of the worker (most recent call last):\n{}\n{}",
                                  FormatFrames(fact.frames, "  "), account.traceback);
}

void Word(const DeadLoader& fact, Account& account) {
  account.Add("worker",
              fmt::format("the loader worker with pid {} {}", fact.pid, FateOf(fact.status)));
}

void Word(const LostBatch& /*fact*/, Account& account) {
  account.Add("why",
              "a loader worker did not hand over its batch: it was killed or exited, or its temp "
              "folder was removed");
}

void Word(const FailedWrite& fact, Account& account) {
  using enum FailedWrite::Error;
  const bool has_path = !fact.path.empty();
  const std::string system = has_path ? "the file system at " + fact.mount : "a file system";
  const std::string space =
      has_path ? fmt::format(" ({} free of {})", FormatSize(fact.free), FormatSize(fact.size)) : "";
  const std::string file = has_path ? fact.path : "a file";
  const bool looks_full = has_path && (fact.free < kMiB || fact.has_no_inodes);
  if (fact.error == kQuota) {
    account.Add("why", fmt::format("the disk quota on {} is used up, so {} could not be written",
                                   system, file));
    account.Add("try", "see quota -s, and remove old checkpoints or save elsewhere");
  } else if (looks_full || fact.error == kFull) {
    const std::string state = fact.has_no_inodes ? "is full, having no inodes left"
                              : looks_full       ? "is full" + space
                                                 : "ran out of space";
    account.Add("why", fmt::format("{} {}, so {} could not be written", system, state, file));
    account.Add("try", "remove old checkpoints, or save elsewhere");
  } else {
    account.Add("why",
                fmt::format("writing {} failed, and PyTorch does not say why; {} has room now{}",
                            file, system, space));
    account.Add("try",
                "look for a disk quota (quota -s), a size limit (ulimit -f), or a disk that was "
                "full for a moment");
  }
}

void Word(const ShmUse& fact, Account& account) {
  const std::string space =
      fmt::format("{} free of {}", FormatSize(fact.free), FormatSize(fact.size));
  if (!fact.ran_out) {
    account.Add("shm", "/dev/shm had " + space);
    return account.Add("try",
                       "look for a mapped file that was truncated or replaced, or a disk error");
  }
  // The segments of a process that fails are freed at once, perhaps before they were seen.
  account.Add("why",
              "/dev/shm ran out of space: " +
                  (fact.free <= fact.size / 10
                       ? "it had " + space
                       : "the job needed more than it could give of its " + FormatSize(fact.size)));
  account.Add("try", fmt::format("fewer loader workers or smaller batches, or {}", kEnlarge));
}

std::optional<std::string> SmallShmWarning(Bytes size) {
  if (size > kSmallShm) return std::nullopt;
  return fmt::format("/dev/shm has only {}, which DataLoader workers and NCCL soon fill; {}",
                     FormatSize(size), kEnlarge);
}

void Word(const ExpiredTimer& fact, Account& account) {
  account.Add("why", fmt::format("the watchdog timer {} of pid {} expired, so it was sent {}",
                                 Quoted(fact.scope), fact.pid, SignalName(fact.signal)));
}

void Word(const LostPeer& fact, Account& account) {
  using enum LostPeer::Kind;
  account.Add(
      "why",
      fact.kind == kNeverMet
          ? "its process group never formed: not all ranks reached the store and each other"
      : fact.kind == kTimedOut
          ? "it timed out waiting for a peer, so it is probably a victim"
          : "it lost a peer, so it is probably a victim: another rank closed its connections");
}

void Word(const EarlyExit& fact, Account& account) {
  account.what = "exited with status 0 before its peers were done,";
  account.Add("others",
              fmt::format("rank {} then lost its connection to a peer{}{}, and {}", fact.victim,
                          fact.place.empty() ? "" : " at ", fact.place, FateOf(fact.ending)));
  account.Add("why", "the ranks may disagree on how many steps there are");
}

void Word(const UnreadTraceback& /*fact*/, Account& account) {
  account.traceback = "[no traceback, as the disk with its logs does not answer]";
}

void Word(const SlowPreflight& fact, Account& account) {
  account.what = fmt::format("was still running at the limit of {} (--preflight-timeout)",
                             FormatDuration(fact.timeout));
  if (fact.waits_for_peers)
    account.Add(
        "try",
        "if no rank is stuck by itself, check the network between the nodes, with NCCL_DEBUG=INFO");
}

void Word(const FailedPreflight& /*fact*/, Account& account) {
  account.what = "failed the preflight: it " + account.what;
}

void Word(const StuckExit& fact, Account& account) {
  account.what = fact.is_ended ? "raised an exception, and could not finish exiting,"
                               : "has raised an exception, and has not finished exiting";
  const bool joins_threads = std::ranges::any_of(fact.frames, [](const Frame& frame) {
    return frame.function == "_shutdown" && frame.file.ends_with("/threading.py");
  });
  if (joins_threads) {
    account.Add(
        "stuck",
        "it waits for a thread that is no daemon; stop that thread, or start it with daemon=True");
  } else if (!fact.frames.empty()) {
    account.Add("stuck", "in an exit handler, at " + WholePlaceOf(fact.frames));
  }
  if (fact.is_ended) return;
  account.Add("error", fact.error);
  account.Add("next",
              fmt::format("the attempt ends once it has done no work for {} (--shutdown-timeout)",
                          FormatDuration(fact.grace)));
}

}  // namespace rankrun
