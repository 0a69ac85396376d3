#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "supervisor/policy/saves/ledger.h"

namespace rankrun {

// Something that a process of the job does under --checkpoint-dir, or a step of its training.
struct FileEvent {
  enum class Kind { kOpened, kClosed, kAdded, kMoved, kRemoved, kRead, kStep };
  Kind kind = Kind::kOpened;
  std::string path;  // below the folder
  Bytes size = 0;    // at a close, -1 if that failed
  pid_t pid = 0;
  pid_t thread = 0;
  int owner = 0;               // the same for all of one rank's writers
  bool is_background = false;  // the thread does not train
  bool replaces = false;
  int fd = -1;
  uint64_t inode = 0;
  std::string from;
};

// Tells where each save on this node begins and ends, and says that one is whole only on evidence:
// it has the shape of the one before, the next has begun, or its writers have gone back to training.
class SaveTracker {
 public:
  struct World {
    std::function<bool(pid_t pid, pid_t thread)> is_alive;
    std::function<Bytes(pid_t pid, int fd)> position;
    bool uses_torch = false;
    bool has_failed = false;  // the attempt
  };

  void BeginAttempt();
  void Add(const FileEvent& event, Instant now);
  void Look(const World& world, Instant now);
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
  bool Forbids(const FileEvent& change) const;
  // Since the last write or the last call of CountStepsAnew, by the slowest process that trains.
  int StepsTaken() const;
  void CountStepsAnew();

  const Saves& saves() const { return saves_; }
  SaveLedger& ledger() { return ledger_; }
  const SaveLedger& ledger() const { return ledger_; }
  bool has_stepped() const { return has_stepped_; }
  bool has_files() const { return !files_.empty(); }

 private:
  struct File : FileEvent {
    std::string role;
    int burst = 0;  // files share one if no step came between them
    Instant opened_at;
    Instant written_at;
    bool is_open = false;
    bool has_close_failed = false;
    bool is_writer_alive = true;
    bool is_thread_alive = true;

    bool is_being_written() const { return is_open && is_writer_alive && !has_close_failed; }
  };
  using Files = std::vector<File>;
  struct Shape {
    struct Part {
      int files = 0;
      Bytes weights = 0;
    };
    std::map<std::string, Part> parts;  // by role
    bool is_plain = false;              // the threads that train wrote it, at one go
    bool is_checkpoint = false;
    Duration longest_pause{};
  };
  // Of a file to those before it.
  enum class Relation { kSameSave, kNextSave, kOwnRhythm, kOtherOutput };
  struct Trainer {
    int steps = 0;
    int new_steps = 0;
  };

  void NoteStep(pid_t pid);
  void Begin(const FileEvent& event, Instant now);
  void Close(const FileEvent& event, Instant now);
  void MakeRoom(const std::string& path, Instant now);
  void Move(const FileEvent& event, Instant now);
  void Remove(const std::string& path, Instant now);
  bool HasMovedOn(Instant now) const;
  bool NoteActivity(const std::string& role, Instant now);
  Relation RelationOf(const File& file) const;
  void Place(File file, Instant now);
  void EndSaveBefore(int burst, Instant now);
  void AdoptLateParts();
  void Finish(const Files& files, Instant now);

  bool MayHoldWeights(const File& file) const;
  const File* MainOf(const Files& files) const;
  bool IsSmall(const File& file) const;
  Save SaveOf(const Files& files) const;
  Shape ShapeOf(const Files& files) const;
  const Shape* ExpectedFor(const Files& files) const;
  bool Fits(const Files& files, const Shape& expected, bool has_stepped) const;
  bool IsWhole(Instant now) const;

  Saves saves_;
  Files files_;  // since the last save
  std::map<pid_t, Trainer> trainers_;
  int burst_ = 0;
  bool has_stepped_ = false;
  bool has_stepped_since_write_ = false;
  bool has_failed_ = false;
  Instant written_at_;
  std::optional<Instant> lost_last_at_;  // the last save has been written over, or removed
  // These outlast an attempt.
  SaveLedger ledger_;
  bool uses_torch_ = false;
  bool has_ever_stepped_ = false;
  std::map<std::string, Shape> shapes_;  // by the role of the main file
  std::set<std::string> unrelated_;      // roles of small files that have a rhythm of their own
  std::string last_main_file_;
  Instant last_ended_at_;
  Bytes largest_file_ = 0;
};

}  // namespace rankrun
