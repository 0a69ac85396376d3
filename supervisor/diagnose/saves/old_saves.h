#pragma once

#include "supervisor/diagnose/saves/tracker.h"
#include "supervisor/model/step.h"

namespace rankrun {

// Under --unattended, has a file of a save renamed rather than emptied, and dropped once the save
// that takes its place is whole.
class OldSaves {
 public:
  void BeginAttempt(const Plan& plan);
  // To a change that may go on.
  GateAnswer Answer(const FileEvent& change, const SaveTracker& tracker, Bytes last_save);
  void Note(const FileEvent& event, Instant now);
  // All that was begun by then is whole.
  void Release(Instant until);
  void Next(const NodeSnapshot& node, Step& step);

  // Whether all the weights that this attempt has written over are still there.
  bool has_kept_all() const { return has_kept_weights_ && !has_lost_weights_; }

 private:
  struct Kept {
    Instant at;
    Bytes size = 0;
    bool is_being_replaced = false;
    uint64_t inode = 0;  // of its successor
  };

  std::map<std::string, Kept> kept_;
  std::vector<std::string> to_drop_;
  int drops_ = 0;  // under way
  bool has_kept_weights_ = false;
  bool has_lost_weights_ = false;
  bool has_unseen_limit_ = false;  // such as a quota
  std::optional<UnkeptSave> unkept_;
  bool has_told_ = false;
};

}  // namespace rankrun
