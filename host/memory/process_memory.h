#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>

#include "base/units.h"

namespace rankrun {

// The value of "Key: 12 kB" or "key 12288" at the start of a line.
std::optional<Bytes> FindAmount(std::string_view text, std::string_view key);

// From /proc/PID/status, which is cheap. Pages shared after a fork count in each process.
struct ResidentMemory {
  Bytes anonymous = 0;  // in RAM or swap
  Bytes shared = 0;
};
std::optional<ResidentMemory> ParseResidentMemory(std::string_view status);
std::optional<ResidentMemory> ReadResidentMemory(pid_t pid);

using FileKey = std::pair<uint64_t, uint64_t>;  // device and inode

// A shared-memory object without a name: a memfd, an unlinked segment, or a shared anonymous map.
struct NamelessUse {
  Bytes share = 0;     // of the mapped pages, each divided among those who map it
  Bytes resident = 0;  // of the mapped pages, undivided
  bool had_name = false;
  bool is_pinned = false;
};

// With each shared page divided among its users. The kernel walks every page for this, and the
// process cannot call mmap meanwhile.
struct ProportionalMemory {
  Bytes anonymous = 0;  // in RAM or swap, with `lazily_freed`
  Bytes private_dirty = 0;
  Bytes lazily_freed = 0;  // by MADV_FREE: the kernel takes it back when it needs room
  // How far `anonymous` may be off, since smaps adds up a file's pages and private copies of them.
  Bytes uncertain = 0;
  std::map<FileKey, NamelessUse> nameless;
};
// `processes` is how many may share a page.
ProportionalMemory ParseSmaps(std::string_view text, int processes = 1);
std::optional<ProportionalMemory> ReadProportionalMemory(pid_t pid, bool maps_shared_memory,
                                                         int processes);

struct NamelessFile {
  Bytes allocated = 0;
  uint64_t birth = 0;     // 0 if unknown
  bool had_name = false;  // in /dev/shm, by which any job could have opened it
};
// Tells shared memory that is older than the job, and so not its own, even once it has no name.
class JobStart {
 public:
  static JobStart Now();
  bool Predates(const FileKey& key, uint64_t birth) const;

 private:
  uint64_t time_ = 0;
  FileKey next_in_shm_;
};

// Those that the process maps, without their sizes.
std::set<FileKey> MappedNamelessFiles(pid_t pid);
// Those that the process has open.
std::map<FileKey, NamelessFile> OpenNamelessFiles(pid_t pid);

}  // namespace rankrun
