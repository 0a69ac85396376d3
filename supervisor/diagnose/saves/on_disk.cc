#include "supervisor/diagnose/saves/on_disk.h"

#include "base/text.h"
#include "in_rank/journal/save_format.h"
#include "supervisor/diagnose/saves/names.h"

namespace rankrun {

namespace {

// With a final slash, or empty for the top.
std::vector<std::string> FilesBelow(const std::string& folder, const Listing& files) {
  std::vector<std::string> below;
  for (auto at = files.lower_bound(folder); at != files.end() && at->first.starts_with(folder);
       ++at) {
    if (!IsLog(at->first) && !Contains(at->first, ".rankrun-")) below.push_back(at->first);
  }
  return below;
}

// As checkpoint-500/ is, and with it a global_step500/ inside.
std::optional<std::string> StepFolderOf(const std::string& file) {
  std::optional<std::string> found;
  for (std::string folder = FolderOf(file); !folder.empty(); folder = FolderOf(folder)) {
    folder.pop_back();
    if (IsNamedAfterStep(LastPartOf(folder)) &&
        (!found || NumbersIn(LastPartOf(folder)) == NumbersIn(LastPartOf(*found))))
      found = folder;
  }
  return found;
}

struct ListedSave {
  std::string path;
  std::vector<std::string> files;
  Bytes bytes = 0;
  int64_t changed_at = 0;
  bool is_last_whole = false;
  bool is_like_those_seen = false;
};

void FillIn(const std::string& path, const Listing& files, ListedSave& save) {
  save.path = path;
  save.files =
      files.contains(path) ? std::vector{path} : FilesBelow(path.empty() ? "" : path + "/", files);
  for (const std::string& file : save.files) {
    save.bytes += files.at(file).size;
    save.changed_at = std::max(save.changed_at, files.at(file).changed_at);
  }
}

std::vector<ListedSave> SavesAmong(const Listing& files, const Saves& seen) {
  std::map<std::string, ListedSave> by_path;
  for (const auto& [file, facts] : files) {
    const bool is_like =
        RoleOf(file) == RoleOf(seen.main_file) || RoleOf(file) == RoleOf(seen.unsure);
    if (facts.size == 0 || (!is_like && !SoundsLikeWeights(file))) continue;
    ListedSave& save = by_path[SaveWith(file, files)];
    save.is_last_whole |= file == seen.main_file && !seen.has_overwritten;
    save.is_like_those_seen |= is_like;
  }
  std::vector<ListedSave> saves;
  for (auto& [path, save] : by_path) {
    FillIn(path, files, save);
    saves.push_back(std::move(save));
  }
  return saves;
}

// Than the one of its kind before it.
bool IsShort(const ListedSave& save, const std::vector<ListedSave>& all) {
  const ListedSave* before = nullptr;
  for (const ListedSave& other : all) {
    if (other.changed_at < save.changed_at && RoleOf(other.path) == RoleOf(save.path) &&
        (before == nullptr || other.changed_at > before->changed_at))
      before = &other;
  }
  if (before == nullptr) return false;
  const auto is_there = [&](const std::string& old) {
    return std::ranges::count(save.files, RoleOf(old), RoleOf) > 0;
  };
  return (before->bytes > 4 * kKiB && save.bytes < before->bytes / 10 * 9) ||
         !std::ranges::all_of(before->files, is_there);
}

bool IsShortOf(const std::string& path, const std::string& before, const Listing& files) {
  std::vector<ListedSave> both(2);
  FillIn(path, files, both[0]);
  FillIn(before, files, both[1]);
  return IsShort(both[0], both);
}

}  // namespace

std::string SaveWith(const std::string& file, const Listing& files) {
  if (const auto folder = StepFolderOf(file); folder && FilesBelow(*folder + "/", files).size() > 1)
    return *folder;
  const std::string folder = FolderOf(file);
  std::string name = folder.substr(0, folder.size() - (folder.empty() ? 0 : 1));
  if (IsLoadedByFolder(file)) return name;
  if (folder.empty() || IsWholeByItself(file)) return file;
  const auto completes_it = [&](const std::string& other) {
    return other != file && FolderOf(other) == folder && SoundsLikeWeights(other) &&
           (IsShard(other) || (RoleOf(other) != RoleOf(file) && !IsWholeByItself(other)));
  };
  return std::ranges::any_of(FilesBelow(folder, files), completes_it) ? name : file;
}

std::optional<std::string> FindLastSave(const Listing& files, const Saves& saves,
                                        const SealOf& seal_of) {
  const std::vector<ListedSave> all = SavesAmong(files, saves);
  Bytes largest = 0;
  for (const ListedSave& save : all) largest = std::max(largest, save.bytes);
  // A small file may only point to a save.
  const auto standing = [&](const ListedSave& save) {
    return std::tuple(!IsSideFile(save.path), save.is_last_whole, save.is_like_those_seen,
                      save.bytes > 4 * kKiB || 20 * save.bytes >= largest,
                      SoundsLikeCheckpoint(save.path) + IsWholeByItself(save.path), save.changed_at,
                      NumbersIn(save.path));
  };
  std::vector<ListedSave> ranked = all;
  std::ranges::sort(ranked, std::greater(), standing);
  const auto is_torn = [&](const std::string& file) {
    const Seal seal = seal_of(file);
    const bool is_listed = !saves.has_kept_old && std::ranges::count(saves.torn, file) > 0;
    return seal == Seal::kMissing || (is_listed && !(saves.is_short && seal == Seal::kThere));
  };
  for (const ListedSave& save : ranked) {
    if ((save.is_last_whole || !IsShort(save, all)) && std::ranges::none_of(save.files, is_torn))
      return save.path;
  }
  return std::nullopt;
}

std::set<std::string> FindTornSaves(const Listing& files, const Saves& saves,
                                    const SealOf& seal_of) {
  // With no other save left, to hide the torn one would start the job from scratch.
  if (saves.has_overwritten && !saves.has_kept_old && !FindLastSave(files, saves, seal_of))
    return {};
  const auto whole_of = [](const std::string& path) {
    return StepFolderOf(path + "/").value_or(path);
  };
  // Where the old files are back under the same names, only a file itself can tell.
  const bool are_names_sure = !saves.has_overwritten && !saves.has_kept_old;
  std::vector<std::string> doubted = saves.last_written;
  doubted.insert(doubted.end(), saves.torn.begin(), saves.torn.end());
  if (!saves.unsure.empty()) doubted.push_back(saves.unsure);
  std::set<std::string> torn;
  bool lacks_part = false;
  for (const std::string& file : doubted) {
    const bool is_listed = are_names_sure && std::ranges::count(saves.torn, file) > 0;
    const bool is_certain = seal_of(file) == Seal::kMissing || (is_listed && !saves.is_short);
    // What was closed may be whole, and is moved only if it has less than the one before it.
    const bool is_next = (is_listed || (are_names_sure && file == saves.unsure)) &&
                         files.contains(saves.main_file) &&
                         IsShortOf(whole_of(file), whole_of(saves.main_file), files) &&
                         seal_of(whole_of(file)) != Seal::kThere;
    if (is_certain || is_next) torn.insert(file);
    lacks_part |= is_certain && are_names_sure && !IsWholeByItself(file);
  }
  for (const std::string& file : lacks_part ? saves.last_written : std::vector<std::string>()) {
    if (!IsWholeByItself(file) && file != saves.main_file) torn.insert(file);
  }
  std::set<std::string> wholes;
  for (const std::string& file : torn) {
    const std::string save = whole_of(file);
    const bool exists = files.contains(save) || !FilesBelow(save + "/", files).empty();
    // The last whole save may have been renamed to make room.
    const bool holds_last = IsWithin(saves.main_file, save) && file != saves.main_file;
    if (exists && !holds_last && !SoundsUnfinished(save)) wholes.insert(save);
  }
  return wholes;
}

std::string KeptNameOf(const std::string& path) {
  return FolderOf(path) + "." + LastPartOf(path) + KEPT_SAVE_ENDING;
}

KeptFiles FindKeptFiles(const Listing& files, const Saves& saves, const SealOf& seal_of) {
  constexpr std::string_view kEnding = KEPT_SAVE_ENDING;
  KeptFiles kept;
  bool is_one_smaller = false;
  for (const auto& [name, old] : files) {
    const std::string base = LastPartOf(name);
    if (!base.starts_with('.') || !base.ends_with(kEnding) || base.size() <= kEnding.size() + 1)
      continue;
    const std::string path = FolderOf(name) + base.substr(1, base.size() - kEnding.size() - 1);
    const Bytes size = files.contains(path) ? files.at(path).size : 0;
    const Seal seal = seal_of(path);
    const bool is_smaller = old.size > 4 * kKiB && size < old.size / 100 * 99;
    const bool looks_torn =
        size == 0 || seal == Seal::kMissing || (is_smaller && seal == Seal::kUnknown);
    kept.are_needed |= looks_torn;
    is_one_smaller |= is_smaller;
    if (!is_smaller) kept.superseded.push_back(path);
    // Another node that looks meanwhile must come to the same verdict.
    kept.paths.insert(looks_torn ? kept.paths.end() : kept.paths.begin(), path);
  }
  // A last save is often smaller on purpose, as without its optimizer. One that lacks a file is
  // not.
  if (saves.has_overwritten || saves.has_kept_old)
    kept.are_needed |= saves.torn.empty() ? saves.has_overwritten && !saves.unsure.empty()
                                          : !saves.is_short || !is_one_smaller;
  return kept;
}

}  // namespace rankrun
