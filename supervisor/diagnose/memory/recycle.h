#pragma once

#include "supervisor/model/job_spec.h"
#include "supervisor/model/step.h"

namespace rankrun {

// Knows how often the job saves, and whether a rank's memory will last until the next save.
class SaveForecast {
 public:
  // Against a hard limit it leaves more room, and takes no single jump for a leak.
  explicit SaveForecast(bool is_for_limit = false) : is_for_limit_(is_for_limit) {}

  void BeginAttempt(Instant now);
  void NoteStepsBegan(Instant at);
  // `key` tells one rank's use of one resource from the others.
  void Observe(int key, Bytes used);
  void NoteSave(Instant now);
  // The most that it will use before the next save. Call it once for each key, after NoteSave.
  Bytes UseAtNextSave(int key, const Outlook& outlook);

  std::optional<Duration> TimeToNextSave(Instant now) const;

 private:
  struct Use {
    Bytes peak = 0;  // since the last save
    std::optional<Bytes> at_last_save;
    Bytes growth = 0;  // up to that
  };

  bool is_for_limit_;

  std::map<int, Use> uses_;
  std::deque<Duration> intervals_;  // the latest, of any attempt
  Instant since_;
  int saves_ = 0;
};

// Sees that a recycle loses no work. With --checkpoint-dir it chooses the save to recycle after.
// Without, it checks that the ranks handle the checkpoint signal.
class RecycleWatch {
 public:
  // One rank's use of a resource for which it has a budget, or all ranks' use of the node.
  struct Budgeted {
    RankId id;
    Resource resource = Resource::kRam;
    Outlook outlook;
    Bytes without_helpers = 0;
    bool is_of_node = false;  // the rank is then the one that has most

    int key() const { return is_of_node ? -1 : 2 * id.row + (resource == Resource::kVram ? 1 : 0); }
  };

  explicit RecycleWatch(const JobSpec& spec)
      : spec_(spec), forecast_(spec.memory.recycles_by_forecast) {}

  void Next(const NodeSnapshot& node, const std::vector<Budgeted>& budgets, Instant now,
            Step& step);
  // After a save: one that would pass --recycle-at before the next, if any would.
  const Budgeted* Outgrower(const std::vector<Budgeted>& budgets, bool renewals_hold_helpers,
                            Instant now);
  // For a rank that nears --recycle-at. Nothing if recycles do not wait for saves.
  std::optional<AwaitedSave> SaveToAwait(const NodeSnapshot& node, Instant now, Step& step);
  bool IsActive(const NodeSnapshot& node) const {
    return spec_.memory.recycles() && node.attempt.trains();
  }

 private:
  void CheckHandlers(const NodeSnapshot& node, Step& step);
  void FollowCheckpointSignal(const NodeSnapshot& node, Instant now, Step& step);

  const JobSpec& spec_;
  SaveForecast forecast_;
  SaveForecast forecast_without_helpers_;
  bool has_checked_handlers_ = false;
  std::optional<Instant> inspect_at_;
  std::vector<RankStack> stacks_;  // from just before --checkpoint-timeout runs out
};

}  // namespace rankrun
