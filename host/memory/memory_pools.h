#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/units.h"

namespace rankrun {

// Memory that can run out: the machine's, or that of a cgroup above this process.
struct MemoryPool {
  std::string name = "the machine";  // or "the cgroup /slurm/job_7"
  bool is_machine = true;
  Bytes limit = 0;
  Bytes available = 0;  // page cache and free swap are available
  Bytes anonymous = 0;
  Bytes shared = 0;
  Bytes free_swap = 0;  // of the machine
};

struct CgroupPlace {
  std::string mount;
  std::string folder;  // this process's, at or below `mount`
  bool v2 = false;
};

// Where a controller, such as "memory", has this process. `root` is for tests.
std::optional<CgroupPlace> FindCgroup(std::string_view controller, const std::string& root = "");

class MemoryPools {
 public:
  explicit MemoryPools(std::string root = "");

  MemoryPool ReadMachine() const;
  // The machine first, then each cgroup whose limit is below the machine's size.
  std::vector<MemoryPool> ReadAll() const;
  MemoryPool Smallest() const;
  // How many processes the OOM killer has killed, in this cgroup if that is counted.
  int64_t OomKills() const;

 private:
  std::optional<MemoryPool> ReadCgroup(const std::string& folder, Bytes free_swap) const;

  std::string root_;
  std::optional<CgroupPlace> place_;
  std::vector<std::string> limited_folders_;
};

// A cgroup's file that holds one number. Nothing for "max".
std::optional<Bytes> ReadCgroupNumber(const std::string& path);
// What the kernel itself holds and cannot reclaim, by a cgroup v2's memory.stat.
Bytes KernelMemoryIn(std::string_view stat);

}  // namespace rankrun
