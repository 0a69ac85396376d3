#include "base/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <memory>

#include "base/fd.h"
#include "base/random.h"

namespace rankrun {
namespace {

constexpr int kMaxFolderDepth = 64;

using Folder = std::unique_ptr<DIR, int (*)(DIR*)>;

Folder OpenFolder(int parent_fd, const std::string& name, int flags) {
  const int fd = openat(parent_fd, name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);
  Folder folder(fd < 0 ? nullptr : fdopendir(fd), closedir);
  if (fd >= 0 && !folder) close(fd);
  return folder;
}

std::vector<std::string> NamesIn(const Folder& folder) {
  std::vector<std::string> names;
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  return names;
}

// It takes one descriptor for each level that is not empty.
bool RemoveEntry(int parent_fd, const std::string& name, const dev_t* device, int depth) {
  if (unlinkat(parent_fd, name.c_str(), 0) == 0 || errno == ENOENT) return true;
  if (unlinkat(parent_fd, name.c_str(), AT_REMOVEDIR) == 0) return true;
  const Folder folder = OpenFolder(parent_fd, name, O_NOFOLLOW);
  struct stat info {};
  if (!folder || fstat(dirfd(folder.get()), &info) != 0 || depth > kMaxFolderDepth) return false;
  if (device != nullptr && info.st_dev != *device) return false;
  for (const std::string& child : NamesIn(folder))
    RemoveEntry(dirfd(folder.get()), child, &info.st_dev, depth + 1);
  return unlinkat(parent_fd, name.c_str(), AT_REMOVEDIR) == 0;
}

}  // namespace

Result<std::string> ReadFile(const std::string& path, size_t limit) {
  RANKRUN_ASSIGN(const Fd fd, Open(path, O_RDONLY | O_NONBLOCK));
  return ReadAll(fd.get(), limit);
}

Result<std::string> ReadFileTail(const std::string& path, size_t limit) {
  RANKRUN_ASSIGN(const Fd fd, Open(path, O_RDONLY | O_NONBLOCK));
  const off_t size = lseek(fd.get(), 0, SEEK_END);
  if (size < 0) return FailWithErrno("cannot read {}", path);
  const auto wanted = static_cast<off_t>(limit);
  lseek(fd.get(), size > wanted ? size - wanted : 0, SEEK_SET);
  return ReadAll(fd.get(), limit);
}

Status WriteExistingFile(const std::string& path, std::string_view text) {
  RANKRUN_ASSIGN(const Fd fd, Open(path, O_WRONLY | O_NONBLOCK | O_APPEND));
  constexpr int kPatienceMs = 2000;
  const Status written = WriteAll(fd.get(), text, kPatienceMs);
  if (written) return kOk;
  return Error{fmt::format("{}: {}", path, written.error().message), written.error().number};
}

Status WriteFileAtomically(const std::string& path, std::string_view text, mode_t mode) {
  struct stat info {};
  const bool exists = stat(path.c_str(), &info) == 0;
  // Renaming over /dev/stdout or /dev/fd/3 would replace the file that the stream leads to.
  const bool names_a_stream =
      path.starts_with("/dev/std") || path.starts_with("/dev/fd/") || path.starts_with("/proc/");
  if (exists && (!S_ISREG(info.st_mode) || names_a_stream)) return WriteExistingFile(path, text);

  char resolved[PATH_MAX];
  const std::string target = realpath(path.c_str(), resolved) != nullptr ? resolved : path;
  const std::string draft = fmt::format("{}/.rankrun-{}", ParentOf(target), RandomName(8));
  const Fd fd(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!fd) return FailWithErrno("cannot write {}", path);
  if (!WriteAll(fd.get(), text) || rename(draft.c_str(), target.c_str()) != 0) {
    Error error = FailWithErrno("cannot write {}", path);
    unlink(draft.c_str());
    return error;
  }
  return kOk;
}

std::vector<std::string> ListFolder(const std::string& path) {
  return NamesIn(OpenFolder(AT_FDCWD, path, 0));
}

Status MakeFolders(const std::string& path, mode_t mode) {
  if (mkdir(path.c_str(), mode) == 0) return kOk;
  if (errno == ENOENT && ParentOf(path) != path) {
    RANKRUN_TRY(MakeFolders(ParentOf(path)));
    if (mkdir(path.c_str(), mode) == 0) return kOk;
  }
  Error error = FailWithErrno("cannot make the folder {}", path);
  if (IsFolder(path)) return kOk;
  return error;
}

bool RemoveTree(const std::string& path) { return RemoveTreeAt(AT_FDCWD, path); }

bool RemoveTreeAt(int parent_fd, const std::string& name) {
  return RemoveEntry(parent_fd, name, nullptr, 0);
}

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

bool IsFolder(const std::string& path) {
  struct stat info {};
  return stat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode);
}

Result<std::string> ReadLink(const std::string& path) {
  char target[PATH_MAX];
  const ssize_t length = readlink(path.c_str(), target, sizeof target);
  if (length < 0) return FailWithErrno("cannot read the link {}", path);
  return std::string(target, length);
}

std::string AbsolutePath(const std::string& path) {
  char here[PATH_MAX];
  if (path.starts_with('/') || getcwd(here, sizeof here) == nullptr) return path;
  return fmt::format("{}/{}", here, path);
}

std::string ParentOf(std::string_view path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return ".";
  return std::string(slash == 0 ? "/" : path.substr(0, slash));
}

std::string BaseName(std::string_view path) {
  return std::string(path.substr(path.rfind('/') + 1));
}

}  // namespace rankrun
