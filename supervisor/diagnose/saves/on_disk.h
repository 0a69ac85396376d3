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
// What a file's own format shows of its end.
enum class Seal { kUnknown, kThere, kMissing };
using SealOf = std::function<Seal(const std::string& path)>;

// What a script is given to load that file: the file, or the folder of which it is a part. It is
// empty for the top folder.
std::string SaveWith(const std::string& file, const Listing& files);
// The one to resume from, be it of this run or of an earlier one.
std::optional<std::string> FindLastSave(const Listing& files, const Saves& saves,
                                        const SealOf& seal_of);
// Those that are to be set aside, once kept files are back.
std::set<std::string> FindTornSaves(const Listing& files, const Saves& saves,
                                    const SealOf& seal_of);

// The name that a file has while its successor is written.
std::string KeptNameOf(const std::string& path);
struct KeptFiles {
  std::vector<std::string> paths;       // as the job knows them, with those that look torn last
  bool are_needed = false;              // since their successors are not all whole
  std::vector<std::string> superseded;  // if not, those whose successor is as large
};
KeptFiles FindKeptFiles(const Listing& files, const Saves& saves, const SealOf& seal_of);

}  // namespace rankrun
