#pragma once

#include "supervisor/model/saves.h"

namespace rankrun {

// Files that were written together.
struct Save {
  std::string name;
  std::string main_file;  // the largest
  Bytes bytes = 0;
  std::map<std::string, Bytes> files;  // with their sizes; 0 for those too small to hold weights
};

// Knows which files of this run's saves are still on disk, and which of them an attempt has read.
// From that it tells a checkpoint from the job's other output, and whether the job has resumed.
class SaveLedger {
 public:
  void BeginAttempt();
  // Returns whether it is a checkpoint.
  bool AddWhole(const Save& save);
  void AddUnsure(const Save& save) { Enter(save, false); }
  // The job's last whole save, which another node may have written.
  void NoteJobSave(const std::string& main_file);
  // One that the job reads or writes before it trains.
  void NoteEarlyFile(const std::string& path, Bytes size);
  void NoteRead(const std::string& path);
  void NoteMoved(const std::string& from, const std::string& to);
  // Returns whether the last checkpoint has lost weights by this.
  bool NoteGone(const std::string& path);

  Resumption resumption() const;
  // Whether that change would cost a checkpoint of an earlier attempt. Small files count only once
  // the job trains, since it may write its settings at each start.
  bool Guards(const std::string& path, bool removes, bool has_stepped) const;
  bool IsOfLast(const std::string& path) const;
  // Whether the file is part of a checkpoint, if it is known.
  std::optional<bool> IsOfCheckpoint(const std::string& path) const;
  bool has_lost_job_last() const { return has_lost_job_last_; }
  int checkpoints() const { return checkpoints_; }

 private:
  struct Entry {
    int number = 0;  // of its save
    int attempt = 0;
    std::string role;
    Bytes weights = 0;
    bool is_checkpoint = false;
  };

  void Enter(const Save& save, bool is_checkpoint);
  bool IsCheckpoint(const Save& save) const;
  bool MayBeLoaded(const std::string& path, const Entry& entry) const;
  void NoteSize(const std::string& path, Bytes size);
  void LearnFromReads();
  void NoteFirstCheckpoint(const std::string& main_file);

  std::map<std::string, Entry> entries_;
  std::map<int, int> last_checkpoints_;  // their numbers, by attempt
  int saves_ = 0;
  int checkpoints_ = 0;
  int attempt_ = 0;
  Entry own_last_;
  Entry job_last_;  // older, while other nodes are not done
  bool has_lost_job_last_ = false;
  std::string first_name_;  // of the checkpoints of the last attempt that made any
  std::string last_name_;
  // The largest file of a checkpoint, and of one that is named like one.
  Bytes largest_ = 0;
  Bytes largest_named_ = 0;
  std::set<std::string> loaded_roles_;
  std::set<std::string> passed_over_roles_;
  // In this attempt.
  std::multimap<int, Entry> read_;
  std::optional<Resumption> settled_;  // by its first save
};

}  // namespace rankrun
