#include "host/ipc/sweep.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "base/files.h"
#include "base/text.h"

namespace rankrun {
namespace {

constexpr size_t kMostListed = 1000;
constexpr const char* kUnseenUser = "a process that cannot be seen from here";

// The kernel grants a write lease only on a file that nobody else has open or mapped. Unlike a
// search of /proc, that covers other users and other containers. Nothing if it cannot tell.
std::optional<bool> IsOpenElsewhere(const std::string& path) {
  const Result<Fd> file = Open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  if (!file) return std::nullopt;
  fcntl(file->get(), F_SETSIG, SIGURG);  // an opener would otherwise send us a fatal SIGIO
  if (fcntl(file->get(), F_SETLEASE, F_WRLCK) == 0) return false;
  return errno == EAGAIN ? std::optional(true) : std::nullopt;
}

bool IsInSweptFolder(const std::string& path) {
  return path.starts_with(SHM_FOLDER) || std::ranges::any_of(Split(path, '/'), [](auto name) {
           return IsLibraryTempFolder(std::string(name).c_str());
         });
}

std::string Describe(pid_t pid) {
  const std::optional<Process> process = ReadProcess(pid);
  return process && !process->dead() ? DescribeProcess(*process) : kUnseenUser;
}

std::optional<std::string> UserOfSegment(int id) {
  shmid_ds info{};
  if (shmctl(id, IPC_STAT, &info) != 0 || info.shm_nattch == 0) return std::nullopt;
  return Describe(info.shm_lpid);
}

// Nothing if it has exited, or only got its pid after the time of the use.
std::optional<std::string> DescribeIfAlive(pid_t pid, uint64_t used_at) {
  const std::optional<Process> process = ReadProcess(pid);
  if (!PidExists(pid) || (process && (process->dead() || StartedAt(process->id) > used_at)))
    return std::nullopt;
  return Describe(pid);
}

// Without a --log-dir, a launcher inside the job puts --redirects there, which may be their only
// copy.
bool HoldsLogs(const IpcObject& object) {
  if (object.kind != kIpcTempFolder || !BaseName(object.path).starts_with("torchelastic_"))
    return false;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator file(object.path, error), end; file != end;
       file.increment(error)) {
    if (file->path().extension() == ".log" && file->file_size(error) > 0) return true;
  }
  return false;
}

bool Remove(const IpcObject& object) {
  const auto id = static_cast<int>(object.inode);
  if (object.kind == kIpcSysvMemory) return shmctl(id, IPC_RMID, nullptr) == 0;
  if (object.kind == kIpcSysvSemaphores) return semctl(id, 0, IPC_RMID) == 0;
  if (object.kind == kIpcTempFolder) return RemoveTree(object.path);
  return unlink(object.path.c_str()) == 0 || errno == ENOENT;
}

void AddCapped(std::vector<std::string>& list, const std::vector<std::string>& more) {
  for (const std::string& item : more) {
    if (list.size() < kMostListed && std::ranges::count(list, item) == 0) list.push_back(item);
  }
}

}  // namespace

void SweepResult::Add(const SweepResult& more) {
  semaphores += more.semaphores;
  segments += more.segments;
  folders += more.folders;
  bytes += more.bytes;
  AddCapped(removed, more.removed);
  AddCapped(left, more.left);
}

// A set has no holders. Its users are those who wait on it, have changed it, or hold the segment
// that it guards, which by custom has the same key.
std::optional<std::string> UseCheck::UserOfSemaphoreSet(const IpcObject& set) const {
  const auto id = static_cast<int>(set.inode);
  semid_ds info{};
  semctl(id, 0, IPC_STAT, &info);
  bool names_a_user = false;
  for (int number = 0; number < static_cast<int>(info.sem_nsems); ++number) {
    if (semctl(id, number, GETNCNT) > 0 || semctl(id, number, GETZCNT) > 0) {
      return "a process that waits on it";
    }
    const pid_t last = semctl(id, number, GETPID);
    names_a_user |= last != 0;
    if (auto user = DescribeIfAlive(last, UINT64_MAX)) return user;
  }
  if (info.sem_otime != 0 && !names_a_user) return kUnseenUser;  // in another PID namespace
  for (auto use = set_users_.lower_bound({id, 0});
       use != set_users_.end() && use->first.first == id; ++use) {
    if (auto user = DescribeIfAlive(use->first.second, use->second)) return user;
  }
  const key_t key = info.sem_perm.__key;
  return key == IPC_PRIVATE ? std::nullopt : UserOfSegment(shmget(key, 0, 0));
}

std::optional<std::string> UseCheck::UserOf(const IpcObject& object) {
  if (object.kind == kIpcSysvSemaphores) return UserOfSemaphoreSet(object);
  if (object.kind == kIpcSysvMemory) return UserOfSegment(static_cast<int>(object.inode));
  const std::optional<bool> is_open =
      object.kind == kIpcTempFolder ? std::nullopt : IsOpenElsewhere(object.path);
  if (is_open == false) return std::nullopt;
  const std::optional<std::string> holder = FindHolder(object);
  return holder || !is_open ? holder : kUnseenUser;
}

std::optional<std::string> UseCheck::FindHolder(const IpcObject& object) {
  if (!everyones_files_) {
    everyones_files_.emplace();
    for (const pid_t pid : AllPids()) {
      const std::optional<Process> process = ReadProcess(pid);
      if (!process || pid == getpid()) continue;
      std::vector<HeldFile> files = FilesHeldBy(pid, process->state != 'D');
      std::erase_if(files, [](const HeldFile& file) { return !IsInSweptFolder(file.path); });
      everyones_files_->emplace_back(pid, std::move(files));
    }
  }
  const auto is_object = [&](const HeldFile& file) {
    return (file.inode == object.inode && file.device == object.device) ||
           file.path == object.path || file.path.starts_with(object.path + "/");
  };
  for (const auto& [pid, files] : *everyones_files_) {
    if (std::ranges::any_of(files, is_object)) return Describe(pid);
  }
  return std::nullopt;
}

bool IsKept(const IpcObject& object, const std::vector<std::string>& keep_patterns) {
  // Each name that a user may know it by: from ipcs, from ls, or from the program's source.
  std::vector<std::string> names;
  if (object.is_sysv()) {
    names = {fmt::format("0x{:08x}", ToNumber<uint32_t>(object.path).value_or(0))};
  } else {
    const std::string file = BaseName(object.path);
    const std::string given = file.starts_with("sem.") ? file.substr(4) : file;
    names = {object.path, file, given, "/" + given};
  }
  return std::ranges::any_of(keep_patterns, [&](const std::string& pattern) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    });
  });
}

SweepResult Sweep(const OwnedObjects& objects, const std::vector<std::string>& keep_patterns,
                  bool dry_run, SetUsers set_users) {
  SweepResult result;
  UseCheck use(std::move(set_users));
  for (const auto& [object, rank] : objects) {
    if (IsKept(object, keep_patterns) || !SizeIfPresent(object) || HoldsLogs(object)) continue;
    const std::string name = DescribeObject(object);
    if (const std::optional<std::string> user = dry_run ? std::nullopt : use.UserOf(object)) {
      AddCapped(result.left, {fmt::format("{} is in use by {}", name, *user)});
      continue;
    }
    // Looking for users took time, so the identity is checked once more.
    const std::optional<Bytes> size = SizeIfPresent(object);
    if (!size) continue;
    if (!dry_run && !Remove(object)) {
      AddCapped(result.left, {FailWithErrno("{} cannot be removed", name).message});
      continue;
    }
    if (result.removed.size() < kMostListed) result.removed.push_back(name);
    if (object.kind == kIpcTempFolder) {
      ++result.folders;
    } else if (object.kind == kIpcSemaphore || object.kind == kIpcSysvSemaphores) {
      ++result.semaphores;
    } else if (object.kind != kIpcTempFile) {
      ++result.segments;
      result.bytes += *size;
    }
  }
  return result;
}

}  // namespace rankrun
