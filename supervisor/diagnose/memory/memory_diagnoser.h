#pragma once

#include "supervisor/diagnose/memory/growth.h"
#include "supervisor/diagnose/memory/recycle.h"
#include "supervisor/diagnose/memory/renewal.h"
#include "supervisor/diagnose/memory/vram.h"

namespace rankrun {

// Makes findings of what happens to the ranks' memory: it learns what grows while a rank rises, so
// that the answer is at hand when the rank is warned of, renewed, recycled or killed.
class MemoryDiagnoser {
 public:
  explicit MemoryDiagnoser(const JobSpec& spec)
      : spec_(spec), vram_(spec.memory), recycles_(spec) {}

  void Next(const NodeSnapshot& node, Instant now, Step& step);

  // Adds what the agents have told of that rank, and the flags.
  MemoryUse Annotated(MemoryUse use) const;
  std::optional<GrowthCause> GrowthOf(int row, Resource resource) const;
  const VramDetector& vram() const { return vram_; }
  const RenewalWatch& renewals() const { return renewals_; }
  // The driver's error events on the job's GPUs in this attempt.
  const std::vector<Xid>& xids() const { return xids_; }
  const std::set<int>& used_gpus() const { return used_gpus_; }

 private:
  struct Growth {
    GrowthTracker tracker;
    int64_t python = 0;
    std::vector<int64_t> asked;
    int workers = 0;  // when it last had any
    bool has_persistent_workers = false;
    bool has_map_style_workers = false;
  };

  void FollowGrowth(const Rank& rank, const NodeSnapshot& node, Instant now, Step& step);
  void NoteGpus(const NodeSnapshot& node, bool is_of_release, Step& step);
  std::vector<RecycleWatch::Budgeted> Budgets(const NodeSnapshot& node) const;
  void OnSave(const NodeSnapshot& node, Instant now, Step& step);
  void Judge(BudgetCrossed crossed, const NodeSnapshot& node, Instant now, Step& step);
  void Judge(LeakFound found, const NodeSnapshot& node, Instant now, Step& step);
  void Judge(Shortage shortage, const NodeSnapshot& node, Instant now, Step& step) const;

  const JobSpec& spec_;
  VramDetector vram_;
  RenewalWatch renewals_;
  RecycleWatch recycles_;
  std::map<Resource, ForecastGate> forecasts_;
  int saves_ = 0;
  bool has_seen_gpus_ = false;
  // In this attempt.
  std::map<int, Growth> growths_;  // by row
  std::optional<Cause> overdue_;   // a recycle that waits for a save
  std::vector<Xid> xids_;
  std::set<int> used_gpus_;
};

}  // namespace rankrun
