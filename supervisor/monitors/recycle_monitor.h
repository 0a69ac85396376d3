#pragma once

#include <functional>
#include <optional>

#include "supervisor/job_spec.h"
#include "supervisor/monitors/growth_monitor.h"
#include "supervisor/monitors/renewal_monitor.h"
#include "supervisor/monitors/save_monitor.h"
#include "supervisor/policy/detectors/recycle.h"
#include "supervisor/policy/node_policy.h"

namespace rankrun {

// Sees that a recycle loses no work. With --checkpoint-dir it chooses the save to recycle after.
// Without, it checks that the ranks handle the checkpoint signal.
class RecycleMonitor {
 public:
  struct Parts {
    const JobSpec& spec;
    const NodePolicy& policy;
    const AgentServer& agents;
    const KeeperPool& keepers;
    ActivityMonitor& activity;
    const GpuMonitor& gpus;
    GrowthMonitor& growth;
    const RenewalMonitor& renewals;
    const SaveMonitor& saves;
    Console& console;
  };

  RecycleMonitor(EventLoop& loop, Parts parts, std::function<void(Event)> on_event)
      : parts_(parts), on_event_(std::move(on_event)), get_stacks_(loop, [this] { GetStacks(); }) {}

  void BeginAttempt();
  // Call after each sample.
  void Look();
  void OnSave();
  // Holds a request for a recycle back until the next save, and tells a forecast of the saves.
  Event Amend(Event event);
  void OnSignal(const action::Signal& signal);

 private:
  struct Budgeted {
    int key = 0;
    Resource resource = Resource::kRam;
    Outlook outlook;
    int slot = 0;
    std::optional<InnerRank> inner;
    Bytes without_helpers = 0;
  };

  bool watches_saves() const { return !parts_.spec.checkpoint_folder.empty(); }
  bool IsActive() const;
  std::optional<Instant> StepsBeganAt() const;
  std::vector<Budgeted> Budgets() const;
  bool RenewalsHoldHelpers() const;
  std::optional<GrowthCause> GrowthOf(const Budgeted& budgeted) const;
  Cause CauseFor(const Budgeted& budgeted) const;
  void CheckHandlers();
  void GetStacks();

  Parts parts_;
  std::function<void(Event)> on_event_;
  SaveForecast forecast_;
  SaveForecast forecast_without_helpers_;
  std::optional<Cause> overdue_;
  bool has_checked_handlers_ = false;
  Timer get_stacks_;
  std::string stacks_;  // from just before --checkpoint-timeout runs out
};

}  // namespace rankrun
