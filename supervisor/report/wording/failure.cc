#include <csignal>

#include "base/exit_codes.h"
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
      return "native code gave up";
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

void Word(const Ending& fact, Account& account) {
  account.what = FateOf(fact);
  if (fact.kind == Ending::Kind::kRaised && fact.status.signal != 0)
    account.Add("exit", "on its way out, it " + FateOf(fact.status));
  if (fact.command_signal != 0)
    account.Add("exit", fmt::format("the command then ended with status {}, as after {}",
                                    ExitCodeForSignal(fact.command_signal),
                                    SignalName(fact.command_signal)));
}

void Word(const Recognised& fact, Account& account) {
  const KnownFailure* row = KnownFailureNamed(fact.name);
  if (row == nullptr) return;
  account.known_as = fact.name;
  account.error = fact.line;
  if (!row->what.empty()) account.what = row->what;
  if (!fact.line.empty()) account.Add("error", fact.line);
  if (fact.is_explained_by_facts) return;
  if (!row->why.empty()) account.Add("why", std::string(row->why));
  if (!fact.noticed_at.empty() && fact.blocks_launches) {
    account.Add("where",
                fact.noticed_at + " has launched that kernel, as CUDA_LAUNCH_BLOCKING=1 shows");
    if (Contains(row->remedy, "CUDA_LAUNCH_BLOCKING")) return;
  } else if (!fact.noticed_at.empty()) {
    account.Add("where", fact.noticed_at +
                             " is only where it was noticed, since kernels run behind Python "
                             "unless CUDA_LAUNCH_BLOCKING=1");
  }
  if (!row->remedy.empty()) account.Add("try", std::string(row->remedy));
}

void Word(const LastWords& fact, Account& account) {
  for (const std::string& line : fact.lines) account.Add("said", line);
}

void Word(const Fellows& fact, Account& account) {
  if (fact.alike.size() > 1) {
    account.Add("others",
                std::ssize(fact.alike) == fact.world_size
                    ? fmt::format("all {} ranks failed with this same error", fact.world_size)
                    : RanksNamed(fact.alike, 8) + " failed with this same error");
  }
  if (!fact.victims.empty() && account.failure_class != FailureClass::kVictim)
    account.Add("others", RanksNamed(fact.victims, 8) + " failed only for want of a peer");
}

void Word(const ExistingFile& fact, Account& account) {
  account.Add("why", fact.is_of_attempt
                         ? fmt::format("{} was made only {} earlier, during this attempt: by "
                                       "another rank in a race, or by this one",
                                       fact.path, FormatDuration(fact.age))
                         : fmt::format("{} was made {} earlier, before this attempt", fact.path,
                                       FormatDuration(fact.age)));
  account.Add("try", std::string(KnownFailureNamed("already_exists")->remedy));
}

void Word(const SharedFile& fact, Account& account) {
  account.Add("why", fmt::format("the dataset opened {} before its {} workers were forked, so they "
                                 "share one position in it, and each one's read moves the others'",
                                 fact.path, fact.workers));
  account.Add("try", "open it in each worker, in worker_init_fn or at the first __getitem__");
}

void Word(const BareSignal& fact, Account& account) {
  if (fact.signal == SIGABRT && !fact.is_from_log &&
      std::ranges::count(account.details, "said", &Detail::label) == 0)
    return account.Add("why", "native code gave up; rankrun heard no reason, but one may be above");
  if (!fact.is_from_log || fact.signal != SIGKILL)
    return account.Add("why", MeaningOfSignal(fact.signal));
  account.Add("unknown",
              "a log cannot tell who sent it; most often it is the kernel's OOM killer, when the "
              "node or the job has no RAM left");
  account.Add("try",
              "dmesg -T | grep -i oom on that node, or sacct -j JOB -o State,MaxRSS,ReqMem; under "
              "rankrun, the ending says which it was");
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

void Word(const FailedWrite& fact, Account& account) {
  using enum FailedWrite::Error;
  const bool has_path = !fact.path.empty();
  const std::string system = has_path ? "the file system at " + fact.mount : "a file system";
  const std::string space =
      has_path ? fmt::format(" ({} free of {})", FormatSize(fact.free), FormatSize(fact.size)) : "";
  const std::string file = has_path ? fact.path : "a file";
  const bool looks_full = fact.looks_full();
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

void Word(const EarlyExit& fact, Account& account) {
  account.what = "exited with status 0 before its peers were done,";
  account.Add("others",
              fmt::format("rank {} then lost its connection to a peer{}{}, and {}", fact.victim,
                          fact.place.empty() ? "" : " at ", fact.place, FateOf(fact.ending)));
  if (!fact.error.empty()) account.Add("error", account.error = fact.error);
  account.Add("why", fact.error.empty()
                         ? "the ranks may disagree on how many steps there are"
                         : "it had that error just before, which its status does not show");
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
  if (fact.is_leaving_group) {
    account.Add("stuck", "in destroy_process_group, which waits for peers that wait for this rank");
    account.Add("error", fact.error);
    return account.Add("try", "call it only when all went well, and not in a finally or an except");
  }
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
