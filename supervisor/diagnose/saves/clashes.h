#pragma once

#include "supervisor/model/snapshot.h"

namespace rankrun {

// Finds a file that the processes of several ranks have open to write it at the same time.
class ClashWatch {
 public:
  void Add(const FileEvent& event);
  // Gives the first only once.
  std::optional<SharedWrite> Next(const NodeSnapshot& node, const std::string& folder);
  const std::optional<SharedWrite>& found() const { return found_; }

 private:
  struct OpenFile {
    std::string path;
    std::set<pid_t> writers;
    std::set<pid_t> have_met;  // the writers, whenever there were several
  };

  std::map<uint64_t, OpenFile> open_;  // by inode
  std::optional<OpenFile> written_;
  std::optional<SharedWrite> found_;
};

}  // namespace rankrun
