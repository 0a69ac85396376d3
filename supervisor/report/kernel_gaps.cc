#include "supervisor/report/kernel_gaps.h"

#include "host/kernel_features.h"

namespace rankrun {

namespace {

using Concern = KernelGapConcern;

struct Check {
  Concern concern;
  bool (*is_missing)();
  const char* text;
};

constexpr Check kChecks[] = {
    {Concern::kBudgets, [] { return !KernelDividesSharedPages() || !KernelListsSysvSegments(); },
     "--max-rss misses pages that loaders copy after a fork, and System V segments, as this kernel "
     "does not show them"},
    {Concern::kBudgets, [] { return !KernelHasSubreapers(); },
     "a process whose parent has exited escapes --max-rss, and is killed only when the last rank "
     "ends, as this kernel has no subreapers"},
    {Concern::kNotices, [] { return !KernelShowsSignalHandlers(); },
     "a notice goes to each rank's topmost program that is not a shell, as this kernel does not "
     "show who handles a signal"},
    {Concern::kHangs, [] { return !KernelCountsTcpTraffic(); },
     "--hang-timeout cannot see network traffic on this kernel, so a job that only waits for data "
     "should touch RANKRUN_HEARTBEAT"},
    {Concern::kAllJobs, [] { return !KernelListsChildren() && ProcHidesOwnProcesses(); },
     "processes that are not dumpable, such as ssh-agent, may outlive the job, as /proc hides them "
     "and lists no children"},
    {Concern::kRareCases, ProcHidesOwnProcesses,
     "/proc has hidepid: a process that is not dumpable, such as ssh-agent, is stopped with its "
     "job, but may not be measured, and rankrun clean cannot find it"},
};

}  // namespace

std::vector<std::string> KernelGaps(std::optional<KernelGapConcern> concern) {
  std::vector<std::string> gaps;
  for (const Check& check : kChecks) {
    if (concern.value_or(check.concern) == check.concern && check.is_missing())
      gaps.emplace_back(check.text);
  }
  return gaps;
}

}  // namespace rankrun
