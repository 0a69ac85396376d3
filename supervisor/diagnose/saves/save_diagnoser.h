#pragma once

#include "supervisor/diagnose/saves/clashes.h"
#include "supervisor/diagnose/saves/old_saves.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/model/step.h"

namespace rankrun {

// Follows the job's saves under --checkpoint-dir. It keeps a stop from
// cutting one off, and an attempt that has not resumed from writing over one.
class SaveDiagnoser {
 public:
  explicit SaveDiagnoser(const JobSpec& spec) : spec_(spec) {}

  void Next(const NodeSnapshot& node, Instant now, Step& step);
  // A process of the job waits for each of these two, and there may be thousands in a second. So
  // they take no step, and only say in review_at() when one is due.
  GateAnswer Answer(const FileEvent& change, Duration waited, bool is_changing,
                    const AttemptState& attempt, Instant now);
  void Note(const FileEvent& event, const AttemptState& attempt, Instant now);
  Instant review_at() const { return review_at_; }

  SaveNews News(Instant now) const;
  // Whether this attempt goes on from the last save, as one after a recycle then would.
  bool GetsFurther() const;

 private:
  GateAnswer Permit(const FileEvent& change, Duration waited, const AttemptState& attempt,
                    Instant now);
  void BeginAttempt(const Placement& placement, Instant now);
  void FollowAttempt(const NodeSnapshot& node, Instant now);
  void FollowJobsSaves(const Saves& saves, Instant now, Step& step);
  void ReviewSoon(Instant at) { review_at_ = std::min(review_at_, at); }
  void Review(const Writers& writers, const NodeSnapshot& node, Instant now, Step& step);
  void PublishState(Instant now, Step& step);
  int SavesBegun() const;
  bool HoldsStop(Instant now) const;

  const JobSpec& spec_;
  SaveTracker tracker_;
  ClashWatch clashes_;
  OldSaves old_saves_;
  Instant review_at_ = Instant::max();
  bool is_watching_ = false;
  bool has_saved_here_ = false;
  bool is_changing_ = false;
  Saves of_job_;
  Placement placement_;
  std::optional<Instant> saved_at_;
  struct OfAttempt {
    event::SavesChanged published;
    SaveProgress of_job;
    std::optional<std::string> to_resume;
    std::optional<Instant> steps_began_at;
    std::optional<Instant> stopping_since;
    std::optional<Instant> signalled_at;
    std::string forbidden;
    int reads = 0;
    int finished_at_stop = 0;
    int confirmed_parts = 0;
    int counted = 0;  // of this node's saves, when the job's last one was whole
    bool follows_saves = false;
    bool has_saved = false;
    bool was_torn_read = false;
    bool has_forbidden = false;
    bool has_found_not_resumed = false;
  } attempt_;
};

}  // namespace rankrun
