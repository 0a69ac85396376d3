#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "host/process/process.h"

namespace rankrun {

// Marks every process of one run, so that it is recognised when no ancestor is left to vouch for
// it. The mark is a random RLIMIT_LOCKS, which Linux has not enforced since 2.4 and which
// survives fork, exec, setsid and an emptied environment.
struct ProcessTag {
  uint64_t value = 0;
  // The hard limit. It differs from `value` inside another run, whose tag it then preserves.
  uint64_t ceiling = 0;
};

// Nothing where the site's own limit leaves too little room to be unique.
std::optional<ProcessTag> NewProcessTag();
// Marks a process, or with 0 the caller. Safe between fork and exec.
void ApplyProcessTag(pid_t pid, ProcessTag tag);
// Marks the caller in a way that its parent can undo, with ClearProcessTag.
void BorrowProcessTag(ProcessTag tag);
void ClearProcessTag(pid_t child);
// Lowers the tag by one, and an outer run's too. It changes nothing of a process without it.
void MarkAsLeftRunning(pid_t pid, uint64_t tag_value);
bool HasProcessTag(pid_t pid, uint64_t tag_value);
// The living ones.
std::vector<Process> TaggedProcesses(uint64_t tag_value);

}  // namespace rankrun
