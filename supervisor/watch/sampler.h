#pragma once

#include <memory>
#include <optional>
#include <set>

#include "host/ipc/journal.h"

namespace rankrun {

// Looks at the ranks' trees, on a thread of its own because a read of /proc can wait for as long
// as a process is stuck. It also keeps the journal short.
class Sampler {
 public:
  Sampler(int ranks, std::shared_ptr<Journal> journal);
  // Leaves a thread that is stuck behind.
  ~Sampler();

  void BeginAttempt();
  void Follow(int rank, pid_t keeper, pid_t leader);

  // Of this attempt: its leaders, and others seen in the last minute.
  std::set<pid_t> RecentPids() const;
  // /dev/shm at its fullest in the last few seconds, since a rank's death frees much of it.
  std::optional<ShmSpace> TightestShm() const;

 private:
  class Worker;
  std::shared_ptr<Worker> worker_;
};

}  // namespace rankrun
