#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "supervisor/policy/amount.h"
#include "supervisor/policy/detectors/findings.h"

namespace rankrun {

struct VramUnenforced {
  enum class Reason {
    kNoDriver,
    kNoAnswer,
    kNeverAnswered,
    kListingFails,
    kNoFigures,
    kOtherPids,
    kUnlistedGrowth,
    kUnknownSize
  };

  Reason reason = Reason::kNoDriver;
  std::string problem;  // in the driver's or the probe's words
  int gpu = 0;
  Bytes growth = 0;
};

// Holds the ranks to their VRAM budgets, looks for leaks, and tells when the driver's list is of no
// use for that.
class VramDetector {
 public:
  using Finding = std::variant<BudgetCrossed, LeakFound, VramUnenforced>;
  // Whether the job has a GPU's device file open. Nothing where those have unusual names.
  using HasOpen = std::function<std::optional<bool>(int gpu)>;

  VramDetector(PerRank<Amount> budgets, double recycle_share, bool enforces, Instant now)
      : budgets_(std::move(budgets)),
        recycle_share_(recycle_share),
        enforces_(enforces),
        began_(now) {}

  void BeginAttempt(Instant now);
  void NoteStartup(int rank, const Startup& startup) { startups_[rank] = startup; }
  // `at_start` is what others had before the job began.
  std::vector<Finding> Observe(const DriverSample& sample, const DriverSample& at_start,
                               const HasOpen& has_open);
  Duration NextInterval() const;
  // Only the first is passed on, and only if a budget was asked for.
  std::vector<Finding> CannotEnforce(VramUnenforced why);
  // Of the ranks that the driver has listed.
  std::map<int, Outlook> Outlooks() const;
  VramCurve CurveOf(int rank) const;

 private:
  struct Rank {
    BudgetGauge gauge;
    History history;
    std::map<int, Bytes> by_gpu;  // when it was last listed
    int samples_over = 0;         // in a row
    Outlook outlook;
  };

  bool has_budget() const { return budgets_.others || !budgets_.exceptions.empty(); }
  void Note(VramUnenforced why);
  void ExplainMissingFigures(const DriverSample& sample, const DriverSample& at_start,
                             const HasOpen& has_open);
  void JudgeRank(MemorySnapshot snapshot, const DriverSample& sample, bool forecasts);

  PerRank<Amount> budgets_;
  double recycle_share_;
  bool enforces_;
  Instant began_;
  std::map<int, Rank> ranks_;
  std::map<int, Startup> startups_;
  int unexplained_samples_ = 0;
  ForecastGate gate_;
  bool is_unenforced_ = false;
  std::vector<Finding> found_;
};

}  // namespace rankrun
