#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/ipc/journal.h"
#include "host/process/holders.h"
#include "host/process/process.h"

namespace rankrun {

struct SweepResult {
  int64_t semaphores = 0;
  int64_t segments = 0;
  int64_t folders = 0;
  Bytes bytes = 0;
  std::vector<std::string> removed;  // the first few
  std::vector<std::string> left;     // each with the reason

  void Add(const SweepResult& more);
};

// Tells whether any process is using an object. Use one for one pass.
class UseCheck {
 public:
  explicit UseCheck(SetUsers set_users = {}) : set_users_(std::move(set_users)) {}

  // Who, as far as that can be seen.
  std::optional<std::string> UserOf(const IpcObject& object);

 private:
  std::optional<std::string> FindHolder(const IpcObject& object);
  std::optional<std::string> UserOfSemaphoreSet(const IpcObject& set) const;

  SetUsers set_users_;
  std::optional<std::vector<std::pair<pid_t, std::vector<HeldFile>>>> everyones_files_;
};

// Whether a --keep-shm pattern covers the object.
bool IsKept(const IpcObject& object, const std::vector<std::string>& keep_patterns);

// Removes each object that is still itself, is not kept, and is used by nobody. Call it once the
// job's processes are gone, so that every user is an outsider.
SweepResult Sweep(const OwnedObjects& objects, const std::vector<std::string>& keep_patterns,
                  bool dry_run = false, SetUsers set_users = {});

}  // namespace rankrun
