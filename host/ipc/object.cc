#include "host/ipc/object.h"

#include <fcntl.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"

namespace rankrun {
namespace {

constexpr Bytes kBlock = 512;

template <typename Time>
uint64_t Nanoseconds(const Time& time) {
  return static_cast<uint64_t>(time.tv_sec) * kSecondInNanoseconds + time.tv_nsec;
}

// An id comes round again only after tens of thousands of others, and then with its own key.
bool IsSameSysvObject(const IpcObject& object, const ipc_perm& owner, time_t changed) {
  const bool lost_its_key = (owner.mode & SHM_DEST) != 0;  // removed, but still attached
  const bool same_key =
      lost_its_key || std::to_string(static_cast<uint32_t>(owner.__key)) == object.path;
  return same_key && owner.cuid == geteuid() && object.device == OwnIpcNamespace() &&
         static_cast<uint64_t>(changed + 2) * kSecondInNanoseconds >= object.birth;
}

}  // namespace

std::optional<FileFacts> StatFile(const std::string& path, bool follow) {
  const int flags = follow ? 0 : AT_SYMLINK_NOFOLLOW;
  struct statx info {};
  if (syscall(SYS_statx, AT_FDCWD, path.c_str(), flags, STATX_BASIC_STATS | STATX_BTIME, &info) ==
      0) {
    return FileFacts{.device = makedev(info.stx_dev_major, info.stx_dev_minor),
                     .inode = info.stx_ino,
                     .birth = (info.stx_mask & STATX_BTIME) != 0 ? Nanoseconds(info.stx_btime) : 0,
                     .changed = Nanoseconds(info.stx_ctime),
                     .owner = info.stx_uid,
                     .mode = info.stx_mode,
                     .allocated = static_cast<Bytes>(info.stx_blocks) * kBlock,
                     .links = info.stx_nlink};
  }
  struct stat plain {};  // old container runtimes forbid statx
  if (errno == ENOENT || fstatat(AT_FDCWD, path.c_str(), &plain, flags) != 0) return std::nullopt;
  return FileFacts{.device = plain.st_dev,
                   .inode = plain.st_ino,
                   .changed = Nanoseconds(plain.st_ctim),
                   .owner = plain.st_uid,
                   .mode = plain.st_mode,
                   .allocated = plain.st_blocks * kBlock,
                   .links = plain.st_nlink};
}

std::vector<SysvSegment> ListSysvSegments() {
  std::vector<SysvSegment> segments;
  const std::string table = ReadFile("/proc/sysvipc/shm", 16 * kMiB).value_or("");
  for (const std::string_view row : Split(table, '\n')) {
    // key shmid perms size cpid lpid nattch uid gid cuid cgid atime dtime ctime rss swap
    const std::vector<std::string_view> columns = Words(row);
    if (columns.size() < 16 || !ToNumber<int>(columns[1])) continue;
    const auto column = [&](size_t at) { return ToNumber<int64_t>(columns[at]).value_or(0); };
    segments.push_back({.id = static_cast<int>(column(1)),
                        .key = static_cast<uint32_t>(column(0)),
                        .creator = static_cast<pid_t>(column(4)),
                        .owner = static_cast<uid_t>(column(9)),
                        .changed = column(13) * kSecondInNanoseconds,
                        .resident = column(14) + column(15)});
  }
  return segments;
}

uint64_t OwnIpcNamespace() {
  return StatFile("/proc/self/ns/ipc", true).value_or(FileFacts()).inode;
}

std::optional<Bytes> SizeIfPresent(const IpcObject& object) {
  const auto id = static_cast<int>(object.inode);
  if (object.kind == kIpcSysvMemory) {
    shmid_ds info{};
    if (shmctl(id, IPC_STAT, &info) != 0) return std::nullopt;
    if (!IsSameSysvObject(object, info.shm_perm, info.shm_ctime)) return std::nullopt;
    return static_cast<Bytes>(info.shm_segsz);
  }
  if (object.kind == kIpcSysvSemaphores) {
    semid_ds info{};
    if (semctl(id, 0, IPC_STAT, &info) != 0) return std::nullopt;
    return IsSameSysvObject(object, info.sem_perm, info.sem_ctime) ? std::optional<Bytes>(0)
                                                                   : std::nullopt;
  }
  const std::optional<FileFacts> file = StatFile(object.path);
  if (!file || file->device != object.device || file->inode != object.inode ||
      file->owner != geteuid() || (object.birth != 0 && file->birth != object.birth)) {
    return std::nullopt;
  }
  if (object.kind == kIpcTempFolder)
    return S_ISDIR(file->mode) ? std::optional<Bytes>(0) : std::nullopt;
  return S_ISREG(file->mode) ? std::optional(file->allocated) : std::nullopt;
}

std::string DescribeObject(const IpcObject& object) {
  if (!object.is_sysv()) return Printable(object.path);
  return fmt::format("System V {} {}", object.kind == kIpcSysvMemory ? "segment" : "semaphore set",
                     object.inode);
}

std::optional<ShmSpace> ReadShmSpace() {
  struct statvfs info {};
  // Without a limit, Linux gives 0 and gVisor the largest size that there is.
  if (statvfs(SHM_FOLDER, &info) != 0 || info.f_blocks == 0 || info.f_blocks >= uint64_t{1} << 48)
    return std::nullopt;
  return ShmSpace{static_cast<Bytes>(info.f_blocks * info.f_frsize),
                  static_cast<Bytes>(info.f_bavail * info.f_frsize)};
}

}  // namespace rankrun
