#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "supervisor/policy/events.h"

namespace rankrun {

// Something that a process of the job has done under --checkpoint-dir.
struct FileEvent {
  enum class Kind { kOpened, kClosed, kRead, kMoved, kMovedFolder };
  Kind kind = Kind::kOpened;
  pid_t pid = 0;
  int fd = 0;
  uint64_t inode = 0;
  Bytes size = 0;
  std::string path;  // below the folder
};

// Tells saves from logs, and when one begins and ends on this node.
//
// Files that are written close together make a save. It is over when all are closed and every
// Python that trains has taken two more steps, the second of which needs its peers.
class SaveTracker {
 public:
  // How far that descriptor has been written. Nothing if its process is gone.
  using Progress = std::function<std::optional<Bytes>(pid_t pid, int fd)>;

  void BeginAttempt();
  void Add(const FileEvent& event, Instant now);
  void NoteStep(int64_t process);
  void NoteGone(const std::function<bool(int64_t process)>& is_gone);
  void Look(const Progress& progress, bool is_stopping, Instant now);
  // Every process has ended.
  void EndAttempt(bool succeeded, Instant now);

  const event::SavesChanged& state() const { return state_; }
  bool has_files() const { return !files_.empty(); }
  bool HasRead(const std::string& path) const { return read_.contains(path); }

 private:
  struct File {
    std::string path;
    Bytes size = 0;
    pid_t writer = 0;
    std::optional<int> fd;  // until it is closed
    bool is_abandoned = false;
    Instant opened_at;
  };
  struct Steps {
    int all = 0;
    int since_write = 0;
  };

  void NoteWritten(const File& file, Instant now);
  bool IsMinor(Bytes size) const { return 100 * size < largest_; }
  bool Matters(const File& file) const;
  Bytes TotalSize() const;
  bool IsShorterThanLast() const;
  bool HasEnded(bool is_stopping, Instant now) const;
  void Finish(Instant now);

  event::SavesChanged state_;
  std::map<uint64_t, File> files_;  // of the save in progress, by inode
  std::map<int64_t, Steps> steps_;
  bool has_stepped_ = false;
  Instant written_at_;
  Instant much_written_at_;
  std::set<std::string> read_;
  std::set<std::string> written_;
  // These outlast an attempt.
  std::map<std::string, Bytes> sizes_;
  std::set<std::string> last_paths_;
  Bytes last_bytes_ = 0;
  Bytes largest_ = 0;
};

}  // namespace rankrun
