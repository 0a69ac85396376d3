#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "supervisor/diagnose/saves/ledger.h"

namespace rankrun {

struct WrittenFile : FileEvent {
  std::string role;
  int burst = 0;  // files share one if no step or long pause came between them
  Instant opened_at;
  Instant written_at;
  bool is_open = false;
  bool has_close_failed = false;
  bool is_writer_alive = true;
  bool is_thread_alive = true;

  bool is_being_written() const { return is_open && is_writer_alive && !has_close_failed; }
};
using WrittenFiles = std::vector<WrittenFile>;

struct SaveShape {
  struct Part {
    int files = 0;
    Bytes weights = 0;
  };
  std::map<std::string, Part> parts;  // by role
  bool is_plain = false;              // the threads that train wrote it, at one go
  bool is_checkpoint = false;
  bool is_in_doubt = false;        // a save has fallen short of it
  bool is_of_other_ranks = false;  // so the next may have other numbers of files, and sizes
  Duration longest_pause{};
};

// Learns what this job's saves are made of, and holds new files up to that.
class SaveShapes {
 public:
  enum class Relation { kSameSave, kNextSave, kOtherOutput };

  void NoteTorch() { uses_torch_ = true; }
  void NoteOtherRanks();
  void ForgetSizes() { largest_file_ = 0; }
  void NoteWhole(const WrittenFiles& files, bool is_checkpoint);
  void NoteShort(const WrittenFile& main);
  // Takes those of `files` that belong to the last save.
  void AdoptLateParts(WrittenFiles& files);
  // Of a file to those before it. The job has trained since the bursts below `stepped_burst`.
  Relation Relate(const WrittenFile& file, const WrittenFiles& files, int stepped_burst);

  // It holds no weights.
  bool IsSmall(const WrittenFile& file) const;
  // It is small and has a rhythm of its own, as a status file does.
  bool IsUnrelated(const WrittenFile& file) const { return unrelated_.contains(file.role); }
  // The largest with weights, if there is one. SaveOf needs one.
  const WrittenFile* MainOf(const WrittenFiles& files) const;
  Save SaveOf(const WrittenFiles& files) const;
  const SaveShape* ExpectedFor(const WrittenFiles& files) const;
  bool Fits(const WrittenFiles& files, const SaveShape& expected, bool has_stepped) const;
  // Whether each file of the last save can be loaded without the others.
  bool HasIndependentParts() const;
  bool uses_torch() const { return uses_torch_; }

 private:
  bool MayHoldWeights(const WrittenFile& file) const;
  SaveShape ShapeOf(const WrittenFiles& files) const;

  std::map<std::string, SaveShape> shapes_;  // by the role of the main file
  std::set<std::string> unrelated_;
  std::string last_main_file_;
  Instant last_ended_at_;
  Bytes largest_file_ = 0;
  bool uses_torch_ = false;
};

}  // namespace rankrun
