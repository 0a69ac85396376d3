#pragma once

#include <sys/types.h>

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace rankrun {

// A file that a process has open or mapped, or as its working folder.
struct HeldFile {
  std::string path;
  // Only of a mapping. Its path can mislead: a semaphore's is the name it had while being made.
  uint64_t device = 0;
  uint64_t inode = 0;
};

// Empty for other users' processes. Listing mappings can wait on a process that is stuck.
std::vector<HeldFile> FilesHeldBy(pid_t pid, bool with_mappings);

// The N of each /dev/nvidiaN among them.
std::set<int> GpuMinorsIn(const std::vector<HeldFile>& files);

}  // namespace rankrun
