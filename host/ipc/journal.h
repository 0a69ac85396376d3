#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "host/ipc/inode_set.h"
#include "host/ipc/object.h"

namespace rankrun {

// Objects, each with the local rank that created it.
using OwnedObjects = std::map<IpcObject, int>;

std::string JournalPath(const std::string& run_folder);
// Adds an object whose creator was proven in another way than by the preloaded library.
void AppendToJournal(const std::string& path, const IpcObject& object, int rank);

void NoteInJournal(const std::string& path, JournalNote gap);

// When each pid was seen to be the last user of each semaphore set, by the set's id and the pid.
using SetUsers = std::map<std::pair<int, pid_t>, uint64_t>;

// Reads a run's journal as it grows, and knows which of its objects exist. Thread-safe.
class Journal {
 public:
  // Makes the file if there is none.
  explicit Journal(std::string path);

  // Sets disk space aside, so that a disk that fills up does not lose the next records.
  void Reserve();
  // Reads the new records, and returns how many bytes they were.
  size_t CatchUp();
  // The same, unless that would mean waiting for a rewrite.
  size_t TryCatchUp();
  // Whether it is mostly history, or has been deleted.
  bool NeedsRewrite();
  // Leaves only what exists. Only the launcher may do this.
  void Rewrite();
  // Between attempts, when no process is left to hold a file that has lost its name.
  void ForgetWhatIsGone();
  // It reads nothing more.
  void Close();

  // As of the last CatchUp; some may have gone since.
  OwnedObjects objects();
  // Those that have come since the last call; none during a rewrite.
  OwnedObjects TakeNewObjects();
  SetUsers set_users();
  // Why objects may be missing from it.
  std::set<JournalNote> gaps();
  // Whether the run made this file of /dev/shm, named or not. Nothing if it may have gone
  // unrecorded.
  std::optional<bool> Made(uint64_t inode);
  const std::string& path() const { return path_; }
  std::string spare_path() const;

 private:
  struct Intent {
    IpcObject object;  // its birth is the time of the intent
    int rank = 0;
  };

  size_t ReadToEnd(const Fd& file, std::string* copy);
  void Take(std::string_view record, std::set<uint64_t>& settled_early);
  void TakeNote(JournalNote note, const IpcObject& fields);
  OwnedObjects ProvenByIntent() const;
  std::string LiveRecords();

  std::mutex mutex_;
  const std::string path_;
  Fd file_;
  size_t size_ = 0;
  size_t size_after_rewrite_ = 0;
  Instant rewrite_failed_at_;
  std::string partial_;
  OwnedObjects objects_;
  std::optional<OwnedObjects> new_objects_;  // once they are asked for
  std::map<uint64_t, Intent> intents_;
  SetUsers set_users_;
  std::set<JournalNote> gaps_;
  InodeSet made_;
};

}  // namespace rankrun
