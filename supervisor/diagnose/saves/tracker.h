#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "supervisor/diagnose/saves/shapes.h"

namespace rankrun {

// Tells where each save on this node begins and ends, and says that one is whole only on evidence:
// it has the shape of the one before, the next has begun, or its writers have gone back to
// training.
class SaveTracker {
 public:
  enum class Stake { kNone, kPart, kWeights };

  // With other ranks than before, this node's part of a save may be another.
  void BeginAttempt(bool has_other_ranks = false);
  void Add(const FileEvent& event, Instant now);
  // Those that Review is to be told of.
  Writers Watched() const;
  // Settles what has become of the files so far. `has_failed` is of the attempt.
  void Review(const Writers& writers, bool uses_torch, bool has_failed, Instant now);
  // Every process has ended.
  void EndAttempt(bool succeeded, Instant now);

  // A stop now could cut a save off.
  bool HoldsStop(Instant now) const;
  // That save takes the place of an older one, and has got further within `lately`.
  bool IsReplacing(Duration lately, Instant now) const;
  // The largest file of a save in progress, if there is one.
  std::string Saving() const;
  // Whether that change is no part of the save in progress, but the start of the next.
  bool BeginsAnother(const FileEvent& change) const;
  // Whether that change would cost a save that this attempt has not resumed from.
  bool Forbids(const FileEvent& change, bool is_last_damaged) const;
  // What of a save that change would empty.
  Stake StakeIn(const FileEvent& change) const;
  // Since the last write or the last call of CountStepsAnew, by the slowest process that trains.
  int StepsTaken() const;
  void CountStepsAnew();

  const Saves& saves() const { return saves_; }
  SaveLedger& ledger() { return ledger_; }
  const SaveLedger& ledger() const { return ledger_; }
  // When the last write of the last whole save ended.
  Instant whole_at() const { return whole_at_; }
  bool has_independent_parts() const { return shapes_.HasIndependentParts(); }
  bool has_stepped() const { return has_stepped_; }
  // Saves and other output.
  int finished() const { return finished_; }
  bool is_idle() const { return files_.empty() && !removed_at_; }

 private:
  struct Trainer {
    int steps = 0;
    int new_steps = 0;
  };

  void NoteStep(pid_t pid);
  void Begin(const FileEvent& event, Instant now);
  void Close(const FileEvent& event, Instant now);
  void MakeRoom(const std::string& path, int owner, Instant now);
  void Move(const FileEvent& event, Instant now);
  void Remove(const std::string& path, Instant now);
  bool HasMovedOn(int owner, Instant now) const;
  bool NoteActivity(const WrittenFile& file, Instant now);
  void Place(WrittenFile file, Instant now);
  void EndSaveBefore(int burst, Instant now);
  void JudgeLastFiles(bool succeeded, Instant now);
  void Finish(const WrittenFiles& files, Instant now);

  bool IsWhole(Instant now) const;

  Saves saves_;
  WrittenFiles files_;  // since the last save
  std::map<pid_t, Trainer> trainers_;
  int finished_ = 0;
  int burst_ = 0;
  int stepped_burst_ = 0;  // the last that steps came before, and not only a pause
  bool has_stepped_ = false;
  std::set<pid_t> stepped_since_write_;
  bool has_failed_ = false;
  Instant written_at_;
  Instant whole_at_;
  std::optional<Instant> lost_last_at_;  // the last save has been written over, or removed
  std::optional<Instant> removed_at_;    // anything, since the remover's last step
  int remover_ = 0;
  // These outlast an attempt.
  SaveLedger ledger_;
  SaveShapes shapes_;
  bool has_ever_stepped_ = false;
};

}  // namespace rankrun
