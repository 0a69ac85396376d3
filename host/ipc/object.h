#pragma once

#include <sys/types.h>

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "in_rank/journal/journal_format.h"

namespace rankrun {

constexpr uint64_t kSecondInNanoseconds = 1'000'000'000;

// One object, named so exactly that a later one of the same name does not match.
// in_rank/journal/journal_format.h explains the fields.
struct IpcObject {
  IpcKind kind = kIpcSharedMemory;
  std::string path;
  uint64_t device = 0;
  uint64_t inode = 0;
  uint64_t birth = 0;

  bool is_sysv() const { return kind == kIpcSysvMemory || kind == kIpcSysvSemaphores; }
  auto operator<=>(const IpcObject&) const = default;
};

// What is at a path. Symlinks are not followed.
struct FileFacts {
  uint64_t device = 0;
  uint64_t inode = 0;
  uint64_t birth = 0;    // 0 where the file system does not keep it (tmpfs before Linux 5.18)
  uint64_t changed = 0;  // never before the birth
  uid_t owner = 0;
  mode_t mode = 0;
  Bytes allocated = 0;
  uint64_t links = 0;

  uint64_t born_by() const { return birth != 0 ? birth : changed; }
};

std::optional<FileFacts> StatFile(const std::string& path, bool follow = false);

// A line of /proc/sysvipc/shm.
struct SysvSegment {
  int id = 0;
  uint32_t key = 0;
  pid_t creator = 0;
  uid_t owner = 0;
  uint64_t changed = 0;  // nanoseconds, in whole seconds
  Bytes resident = 0;    // in RAM or swap
};

std::vector<SysvSegment> ListSysvSegments();
uint64_t OwnIpcNamespace();

// The object's size, if that very object still exists and is this user's.
std::optional<Bytes> SizeIfPresent(const IpcObject& object);
// "/dev/shm/psm_1f", "System V segment 7".
std::string DescribeObject(const IpcObject& object);

struct ShmSpace {
  Bytes size = 0;
  Bytes free = 0;
};
std::optional<ShmSpace> ReadShmSpace();

}  // namespace rankrun
