#pragma once

#include "supervisor/diagnose/memory/budget.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/model/step.h"

namespace rankrun {

// Holds the ranks to their VRAM budgets, looks for leaks, and tells when the driver's list is of no
// use for that.
class VramDetector {
 public:
  using Alarm = std::variant<BudgetCrossed, LeakFound>;

  explicit VramDetector(MemorySpec spec) : spec_(std::move(spec)) {}

  std::vector<Alarm> Next(const NodeSnapshot& node, Step& step);
  // Nothing for a rank that the driver has never listed.
  std::optional<Outlook> OutlookOf(int row) const;
  VramCurve CurveOf(int row) const;

 private:
  struct Use {
    BudgetGauge gauge;
    History history;
    std::map<int, Bytes> by_gpu;  // when it was last listed
    int samples_over = 0;         // in a row
    Outlook outlook;
    std::optional<Leak> forecast;
  };

  // Only the first is passed on, and only if a budget was asked for.
  void CannotEnforce(VramUnenforced why, Step& step);
  void ExplainMissingFigures(const NodeSnapshot& node, Step& step);
  void Judge(const Rank& rank, const Amount& amount, const DriverSample& sample, bool forecasts,
             std::vector<Alarm>& alarms);

  MemorySpec spec_;
  std::map<int, Use> uses_;  // by row
  int unexplained_samples_ = 0;
  ForecastGate gate_;
  bool is_unenforced_ = false;
};

}  // namespace rankrun
