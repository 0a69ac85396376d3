#include "supervisor/cleanup/nesting.h"

#include <unistd.h>

#include "base/files.h"
#include "base/json.h"
#include "base/sha256.h"
#include "host/run_folder.h"
#include "in_rank/journal/journal_format.h"
#include "supervisor/cleanup/run_record.h"

namespace rankrun {

Nesting::Nesting(const Environment& environment, const std::string& own_folder,
                 const std::vector<std::string>& keep_patterns) {
  const std::optional<std::string> heartbeat = LookupNonEmpty(environment, "RANKRUN_HEARTBEAT");
  if (!heartbeat) return;
  const std::string outer = ParentOf(*heartbeat);
  const Result<RunRecord> record = IsPrivateFolder(outer) ? ReadRunRecord(outer) : Error();
  if (!record) return;
  outer_keep_patterns_ = record->keep_patterns;
  link_ = fmt::format("{}/nested.{}", outer, BaseName(own_folder));
  if (symlink(own_folder.c_str(), link_.c_str()) != 0) link_.clear();
  if (keep_patterns.empty()) return;
  const std::string text = Json(keep_patterns).Compact();
  (void)WriteFileAtomically(fmt::format("{}/keep.{}", outer, ToHex(Sha256(text))), text);
}

void Nesting::Leave() const {
  if (!link_.empty()) unlink(link_.c_str());
}

NestedRuns ReadNestedRuns(const std::string& run_folder) {
  NestedRuns nested;
  for (const std::string& name : ListFolder(run_folder)) {
    const std::string path = fmt::format("{}/{}", run_folder, name);
    if (name.starts_with("keep.")) {
      for (std::string& pattern : Json::Parse(ReadFile(path).value_or("")).value_or({}).texts())
        nested.keep_patterns.push_back(std::move(pattern));
    } else if (name.starts_with("nested.")) {
      const std::string folder = ReadLink(path).value_or("");
      if (FitsPattern(BaseName(folder).c_str(), kRunFolderPattern) && IsPrivateFolder(folder)) {
        nested.folders.push_back(folder);
      }
    }
  }
  return nested;
}

}  // namespace rankrun
