#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/console.h"
#include "host/gpu.h"
#include "host/process.h"
#include "supervisor/job_spec.h"
#include "supervisor/policy/memory_story.h"

namespace rankrun {

struct VramUse {
  Bytes used = 0;
  Bytes budget = 0;
  std::optional<Bytes> limit;  // the budget, or what would fill its GPU
  std::optional<double> bytes_per_second;
};

// Holds the ranks to their VRAM budgets and looks for leaks, from the driver's snapshots.
class VramWatch {
 public:
  // `rank_of` tells whose tree a process is in.
  VramWatch(const JobSpec& spec, Console& console, std::function<std::optional<int>(pid_t)> rank_of,
            std::function<std::set<pid_t>()> job_pids, std::function<void(Event)> report)
      : spec_(spec),
        console_(console),
        rank_of_(std::move(rank_of)),
        job_pids_(std::move(job_pids)),
        report_(std::move(report)) {}

  void BeginAttempt();
  // `at_start` is what others had before the job began. Returns how soon to look again.
  Duration Judge(const GpuSnapshot& snapshot, const GpuSnapshot& at_start);
  // Nothing if the driver has listed none of its processes.
  std::optional<VramUse> UseOf(int rank) const;
  UnifiedGpuUse UnifiedUse(const GpuSnapshot& snapshot) const;
  // Says so, once, if a budget was asked for.
  void CannotEnforce(const std::string& why);

 private:
  struct Rank {
    BudgetGauge gauge;
    History history;
    bool seen_over = false;
    VramUse use;
  };
  // What one rank has on each GPU.
  using Holdings = std::map<const Gpu*, Bytes>;

  std::optional<int> Owner(pid_t pid, const GpuSnapshot& at_start);
  bool JobHasOpen(const Gpu& gpu) const;
  void ExplainMissingFigures(const GpuSnapshot& snapshot, const GpuSnapshot& at_start);
  bool JudgeRank(int number, const Holdings& holdings, bool forecasts);

  const JobSpec& spec_;
  Console& console_;
  std::function<std::optional<int>(pid_t)> rank_of_;
  std::function<std::set<pid_t>()> job_pids_;
  std::function<void(Event)> report_;
  std::map<int, Rank> ranks_;
  std::set<ProcessId> known_holders_;
  Instant began_;
  int unexplained_snapshots_ = 0;
  ForecastGate forecasts_;
  bool said_unenforced_ = false;
};

}  // namespace rankrun
