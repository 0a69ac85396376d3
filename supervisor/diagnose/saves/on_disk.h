#pragma once

// What a listing of --checkpoint-dir tells between two attempts, with what this run has seen.

#include <functional>

#include "supervisor/model/saves.h"

namespace rankrun {

struct ListedFile {
  Bytes size = 0;
  int64_t changed_at = 0;
};
using Listing = std::map<std::string, ListedFile>;  // by path below the folder
// Whether that file's own format shows that its end is missing.
using IsCutOff = std::function<bool(const std::string& path)>;

// What a script is given to load that file: the file, or the folder of which it is a part. It is
// empty for the top folder.
std::string SaveWith(const std::string& file, const Listing& files);
// The one to resume from, be it of this run or of an earlier one.
std::optional<std::string> FindLastSave(const Listing& files, const Saves& saves,
                                        const IsCutOff& is_cut_off);
// Those that were cut off, and that have taken no other's place.
std::set<std::string> FindTornSaves(const Listing& files, const Saves& saves,
                                    const IsCutOff& is_cut_off);

// The name that a file has while its successor is written.
std::string KeptNameOf(const std::string& path);
struct KeptFiles {
  std::vector<std::string> paths;  // as the job knows them, with those that look torn last
  bool are_needed = false;         // since their successors are not all whole
};
KeptFiles FindKeptFiles(const Listing& files, const Saves& saves, const IsCutOff& is_cut_off);

}  // namespace rankrun
