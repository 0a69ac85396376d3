#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "host/ipc/object.h"

namespace rankrun {

// Objects, each with the local rank that created it.
using OwnedObjects = std::map<IpcObject, int>;

std::string JournalPath(const std::string& run_folder);
// Adds an object whose creator was proven in another way than by the preloaded library.
void AppendToJournal(const std::string& path, const IpcObject& object, int rank);

// Reads a run's journal as it grows, and knows which of its objects exist. Thread-safe.
class Journal {
 public:
  // Makes the file if there is none.
  explicit Journal(std::string path);

  // Reads the new records, and returns how many bytes they were.
  size_t CatchUp();
  // Rewrites a journal that is mostly history. Only the launcher may do this.
  void CompactIfLarge();
  // As of the last CatchUp; some may have gone since.
  OwnedObjects objects();
  const std::string& path() const { return path_; }

 private:
  struct Intent {
    IpcObject object;  // its birth is the time of the intent
    int rank = 0;
  };

  size_t ReadToEnd(std::string* copy);
  void Take(std::string_view record, std::set<uint64_t>& settled_early);
  OwnedObjects ProvenByIntent() const;

  std::mutex mutex_;
  const std::string path_;
  Fd file_;
  size_t size_ = 0;
  size_t size_after_compaction_ = 0;
  std::string partial_;
  OwnedObjects objects_;
  std::map<uint64_t, Intent> intents_;
};

}  // namespace rankrun
