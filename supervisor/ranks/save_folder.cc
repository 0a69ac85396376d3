#include "supervisor/ranks/save_folder.h"

#include <sys/stat.h>
#include <unistd.h>
#include <filesystem>

#include "base/files.h"
#include "base/text.h"
#include "host/process/holders.h"
#include "host/process/process.h"
#include "supervisor/diagnose/saves/names.h"
#include "supervisor/diagnose/saves/on_disk.h"

namespace rankrun {

namespace {

constexpr size_t kMostListed = 100'000;
constexpr int kDeepestListed = 8;

Listing ListFiles(const std::string& folder) {
  namespace fs = std::filesystem;
  Listing files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                              error);
       !error && entry != fs::recursive_directory_iterator() && files.size() < kMostListed;
       entry.increment(error)) {
    const std::string path = entry->path().string().substr(folder.size());
    if (entry.depth() >= kDeepestListed || IsLog(path + "/") || Contains(path, ".rankrun-"))
      entry.disable_recursion_pending();
    struct stat facts {};
    if (!IsLog(path) && lstat(entry->path().c_str(), &facts) == 0 && S_ISREG(facts.st_mode))
      files[path] = {facts.st_size, facts.st_mtim.tv_sec * 1'000'000'000 + facts.st_mtim.tv_nsec};
  }
  return files;
}

// torch.save and NumPy write zip files, whose directory comes last.
SealOf SealsIn(const std::string& folder) {
  return [folder](const std::string& name) {
    if (ReadFile(folder + name, 4).value_or("") != "PK\3\4") return Seal::kUnknown;
    return Contains(ReadFileTail(folder + name, 1 * kKiB).value_or(""), "PK\5\6") ? Seal::kThere
                                                                                  : Seal::kMissing;
  };
}

// Another job may be saving in the same folder.
bool IsAnyOpen(const std::string& folder, const std::vector<std::string>& paths) {
  for (const pid_t pid : AllPids()) {
    for (const HeldFile& file : FilesHeldBy(pid, false)) {
      if (file.path.starts_with(folder) &&
          std::ranges::count(paths, file.path.substr(folder.size())) > 0)
        return true;
    }
  }
  return false;
}

// Hidden, so that no script takes it for a save. The name is the same for any node that does this.
std::string AsideNameOf(const std::string& path, const struct stat& facts) {
  return fmt::format("{}.{}.rankrun-torn-{}.{:09}", FolderOf(path), BaseName(path),
                     facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec);
}

// Nodes that share the disk may all be doing this, so the file's name is never free.
void PutBack(const std::string& folder, const std::string& path, Mending& mending) {
  const std::string file = folder + path;
  const std::string kept = folder + KeptNameOf(path);
  struct stat torn {};
  if (lstat(file.c_str(), &torn) == 0 && Exists(kept)) {
    const std::string aside = AsideNameOf(path, torn);
    if (link(file.c_str(), (folder + aside).c_str()) == 0 ||
        (errno != EEXIST && rename(file.c_str(), (folder + aside).c_str()) == 0)) {
      mending.set_aside.emplace_back(path, aside);
    } else if (errno != EEXIST && errno != ENOENT) {
      return;
    }
  }
  if (rename(kept.c_str(), file.c_str()) == 0) mending.put_back.push_back(path);
}

void Mend(const std::string& folder, const Listing& files, const Saves& saves, bool has_succeeded,
          Mending& mending) {
  const KeptFiles kept = FindKeptFiles(files, saves, SealsIn(folder));
  if (!kept.paths.empty() && !has_succeeded && IsAnyOpen(folder, kept.paths)) return;
  if (has_succeeded || !kept.are_needed) {
    DropOldSaves(folder, has_succeeded ? kept.paths : kept.superseded);
  } else {
    for (const std::string& path : kept.paths) PutBack(folder, path, mending);
  }
  for (const std::string& path :
       has_succeeded ? std::set<std::string>() : FindTornSaves(files, saves, SealsIn(folder))) {
    struct stat torn {};
    if (lstat((folder + path).c_str(), &torn) != 0) continue;
    const std::string aside = AsideNameOf(path, torn);
    if (rename((folder + path).c_str(), (folder + aside).c_str()) == 0)
      mending.set_aside.emplace_back(path, aside);
  }
}

}  // namespace

Mending MendSaveFolder(const JobSpec& spec, const Saves& saves, bool has_succeeded) {
  const std::string& folder = spec.real_checkpoint_folder;
  Mending mending;
  if (folder.empty()) return mending;
  if (spec.rules.is_unattended) Mend(folder, ListFiles(folder), saves, has_succeeded, mending);
  if (spec.resume_arguments.empty() || has_succeeded) return mending;
  mending.last_save = FindLastSave(ListFiles(folder), saves, SealsIn(folder));
  return mending;
}

void DropOldSaves(const std::string& folder, const std::vector<std::string>& paths) {
  for (const std::string& path : paths) unlink((folder + KeptNameOf(path)).c_str());
}

}  // namespace rankrun
