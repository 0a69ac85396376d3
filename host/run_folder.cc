#include "host/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "base/random.h"

namespace rankrun {

std::vector<std::string> StateFolderCandidates(const Environment& environment, uid_t user) {
  if (const auto chosen = LookupNonEmpty(environment, "RANKRUN_STATE_DIR")) {
    // One that others can enter, as after a plain mkdir, gets a private folder inside.
    return {AbsolutePath(*chosen), fmt::format("{}/rankrun-{}", AbsolutePath(*chosen), user)};
  }
  std::vector<std::string> candidates;
  const std::string temp = AbsolutePath(LookupNonEmpty(environment, "TMPDIR").value_or("/tmp"));
  for (const char* root : {"/tmp", "/var/tmp", temp.c_str()}) {
    std::string path = fmt::format("{}/rankrun-{}", root, user);
    if (std::find(candidates.begin(), candidates.end(), path) == candidates.end()) {
      candidates.push_back(std::move(path));
    }
  }
  return candidates;
}

bool IsPrivateFolder(const std::string& path) {
  struct stat info {};
  return lstat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode) && info.st_uid == geteuid() &&
         (info.st_mode & 077) == 0;
}

Result<RunFolder> RunFolder::Create(const Environment& environment) {
  std::optional<Error> first_error;
  const auto create_in = [](const std::string& parent) -> Result<RunFolder> {
    RANKRUN_TRY(MakeFolders(parent, 0700));
    if (!IsPrivateFolder(parent)) {
      return Fail("{} is not a private folder (yours, mode 0700, no symlink)", parent);
    }
    // A sweeper may take a new folder for a dead run's in the moment before it is locked.
    for (int tries = 0; tries < 8; ++tries) {
      const std::string path = fmt::format("{}/run-{}", parent, RandomName(12));
      if (mkdir(path.c_str(), 0700) != 0)
        return FailWithErrno("cannot make a folder in {}", parent);
      if (std::optional<RunFolder> folder = Claim(path)) return std::move(*folder);
      rmdir(path.c_str());
    }
    return Fail("cannot lock a folder in {}", parent);
  };
  for (const std::string& parent : StateFolderCandidates(environment, geteuid())) {
    Result<RunFolder> folder = create_in(parent);
    if (folder) return folder;
    if (!first_error) first_error = folder.error();
  }
  return first_error.value_or(Error());
}

std::optional<RunFolder> RunFolder::Claim(const std::string& path) {
  Result<Fd> lock = Open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
  // The last holder may have removed it between the open and the lock.
  if (!lock || flock(lock->get(), LOCK_EX | LOCK_NB) != 0 || !IsPrivateFolder(path)) {
    return std::nullopt;
  }
  return RunFolder(path, std::move(*lock));
}

void RunFolder::Remove() const { RemoveTree(path_); }

}  // namespace rankrun
