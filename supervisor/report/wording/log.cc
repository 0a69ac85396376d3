#include <csignal>

#include <csignal>

#include "base/result.h"
#include "base/text.h"
#include "signals/names.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

void Word(const LogQuote& fact, Account& account) {
  account.Add("line", fmt::format("{}{}{}: {}", fact.file, fact.file.empty() ? "" : ":", fact.line,
                                  fact.text));
}

void Word(const LogStop& fact, Account& account) {
  const auto say = [&](std::string what, const char* why, const char* remedy) {
    account.what = std::move(what);
    account.Add("why", why);
    account.Add("try", remedy);
  };
  switch (fact.kind) {
    case LogStop::Kind::kOutOfMemory:
      return say(
          "was killed for running out of memory",
          "Slurm reports that the kernel's OOM killer acted, as the job reached its limit on RAM",
          "ask for more with --mem, or use fewer loader workers; rankrun can name what grows");
    case LogStop::Kind::kNodeFailure:
      return say("lost a node", "Slurm ended it for a node failure",
                 "submit it again; sinfo -R says what became of the node");
    case LogStop::Kind::kTimeLimit:
      return say("was stopped at its time limit", "Slurm ended it, and nothing had failed before",
                 "ask for more with --time, or save and resume; if it had stalled, rankrun "
                 "--hang-timeout shows where");
    case LogStop::Kind::kPreempted:
      return say("was preempted", "Slurm gave its nodes to another job",
                 "save often, and submit it with --requeue");
    case LogStop::Kind::kRequeued:
      return say("was requeued", "a user, an admin or Slurm itself put it back in the queue",
                 "sacct -j JOB --duplicates shows each of its runs");
    case LogStop::Kind::kCancelled:
      return say("was cancelled", "Slurm gives no reason, as after scancel",
                 "sacct -j JOB -o State%30 shows who did it");
    case LogStop::Kind::kSignal:
      break;
  }
  const std::string what = "was stopped by " + SignalName(fact.signal);
  if (fact.signal == SIGHUP)
    return say(what, "its terminal was closed, or the ssh connection dropped",
               "start it in tmux or with setsid; torchrun stops on SIGHUP even under nohup");
  account.what = what;
  account.Add(
      fact.signal == SIGINT ? "why" : "unknown",
      fact.signal == SIGINT
          ? "that is what Ctrl-C sends"
          : "a log cannot tell who sent it; look at the records of the scheduler or the container");
}

void Word(const LogTimeouts& fact, Account& account) {
  constexpr size_t kMostCalls = 4;
  account.what = "hung";
  size_t told = 0;
  for (const auto& [call, ranks] : fact.ranks_by_call) {
    if (++told <= kMostCalls)
      account.Add("waiting", fmt::format("{} timed out in {}",
                                         ranks.empty() ? "a rank" : RanksNamed(ranks, 6), call));
  }
  if (!fact.absent.empty())
    account.Add("absent", RanksNamed(fact.absent, 6) + " reported no such wait");
  if (fact.calls_differ) {
    account.Add("why",
                "the ranks made different calls, or passed different sizes, at the same point");
  } else if (fact.absent.size() == 1) {
    account.Add("why", "all the others waited, so that rank never came to the collective");
  }
  account.Add("unknown", fact.calls_differ ? "a log cannot tell which lines made those calls"
                         : fact.absent.size() == 1 ? "a log cannot tell where it was, or why"
                         : fact.have_all_waited
                             ? "all ranks waited, and a log cannot tell whether for a stuck GPU, "
                               "for the network or for each other"
                             : "this log cannot tell which rank they waited for");
  account.Add("try", "run it under rankrun, which shows each rank's call and line in a hang");
}

void Word(const LogGap& fact, Account& account) {
  constexpr const char* kTexts[] = {
      "the log does not say which rank this was",
      "that is its local rank, and the log does not show whether the job had other nodes",
      "it left no error in this log; look in its own output, or run it under rankrun",
      "no rank here failed by itself; look in the other nodes' logs, and for a node that died",
      "a log does not name the GPU; run nvidia-smi -q and dmesg | grep Xid on that node",
      "the tracebacks of several ranks were interleaved, so the frames below may be mixed",
      "no launcher's verdict follows, so the log may be cut, or the job may have gone on"};
  account.Add("unknown", kTexts[static_cast<size_t>(fact.kind)]);
}

}  // namespace rankrun
