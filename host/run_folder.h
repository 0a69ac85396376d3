#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "host/environment.h"

namespace rankrun {

// As FitsPattern reads it.
inline constexpr const char* kRunFolderPattern = "run-????????????";

// Where a user's runs keep their folders, best first. It does not follow TMPDIR or
// XDG_RUNTIME_DIR while /tmp will do, since whoever sweeps later may have other values.
std::vector<std::string> StateFolderCandidates(const Environment& environment, uid_t user);
// Whether `path` is a real folder of this user's that nobody else can enter.
bool IsPrivateFolder(const std::string& path);

// One run's private files. The folder is locked for as long as the launcher or any keeper lives,
// so whoever can lock it knows that the run is dead. The lock also keeps systemd-tmpfiles away.
class RunFolder {
 public:
  static Result<RunFolder> Create(const Environment& environment);
  // Locks the folder of a dead run. Nothing if the run is alive or the folder is gone.
  static std::optional<RunFolder> Claim(const std::string& path);

  const std::string& path() const { return path_; }
  // Keepers inherit this descriptor, and with it the lock.
  int lock_fd() const { return lock_.get(); }
  void Remove() const;

 private:
  RunFolder(std::string path, Fd lock) : path_(std::move(path)), lock_(std::move(lock)) {}

  std::string path_;
  Fd lock_;
};

}  // namespace rankrun
