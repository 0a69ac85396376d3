#include "supervisor/history/history_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <map>

#include "base/files.h"
#include "base/sha256.h"
#include "base/text.h"
#include "host/run_folder.h"
#include "supervisor/history/history.h"
#include "supervisor/history/output_log.h"

namespace rankrun {

namespace {

// Nodes of one job start within this of each other, and a running one writes more often.
constexpr int64_t kSameRunSeconds = 600;

struct stat FactsOf(const HistoryEntry& entry, const char* file) {
  struct stat facts {};
  stat(fmt::format("{}/{}", entry.path, file).c_str(), &facts);
  return facts;
}

}  // namespace

Result<std::string> HistoryFolder(const Environment& environment) {
  if (const std::string state = Lookup(environment, "XDG_STATE_HOME").value_or("");
      state.starts_with('/'))
    return state + "/rankrun/history";
  const std::string home = Lookup(environment, "HOME").value_or("");
  if (!home.starts_with('/')) return Fail("neither HOME nor XDG_STATE_HOME is an absolute path");
  return home + "/.local/state/rankrun/history";
}

std::string NewHistoryEntry(const std::string& folder, const std::string& job,
                            const std::string& id) {
  return fmt::format("{}/{}-{}-{}", folder, static_cast<int64_t>(UnixTime() * 1000),
                     ToHex(Sha256(job.empty() ? id : job).substr(0, 4)), id);
}

Status CheckHomeIsOurs(const std::string& folder, const Environment& environment) {
  const std::string home = Lookup(environment, "HOME").value_or("");
  // Under sudo, root's folders would lock the user out of their own.
  if (struct stat facts{};
      folder.starts_with(home + "/.local/") &&
      (stat(home.c_str(), &facts) != 0 || (geteuid() == 0 && facts.st_uid != 0)))
    return Fail("{} is not this user's home", Quoted(home));
  return kOk;
}

Status MakeHistoryFolder(const std::string& folder, const Environment& environment) {
  RANKRUN_TRY(CheckHomeIsOurs(folder, environment));
  RANKRUN_TRY(MakeFolders(folder, 0700));
  if (!IsPrivateFolder(folder))
    return Fail("{} is not a private folder (yours, mode 0700, no symlink)", folder);
  return kOk;
}

std::vector<HistoryEntry> ListHistory(const std::string& folder) {
  std::vector<HistoryEntry> entries;
  for (const std::string& name : ListFolder(folder)) {
    const std::vector<std::string_view> parts = Split(name, '-');
    if (parts.size() != 3 || !ToNumber<int64_t>(parts[0]) || parts[1].size() != 8 ||
        parts[2].size() != 8)
      continue;
    entries.push_back({fmt::format("{}/{}", folder, name), ToNumber<int64_t>(parts[0]).value_or(0),
                       std::string(parts[1]), std::string(parts[2])});
  }
  std::ranges::sort(entries, std::greater(), &HistoryEntry::started);
  return entries;
}

double LastWritten(const HistoryEntry& entry) {
  return static_cast<double>(std::max({entry.started / 1000, FactsOf(entry, kEventsFile).st_mtime,
                                       FactsOf(entry, kMemoryFile).st_mtime}));
}

void PruneHistory(const std::string& folder) {
  std::multimap<double, HistoryEntry, std::greater<>> by_last_write;
  for (HistoryEntry& entry : ListHistory(folder))
    by_last_write.emplace(LastWritten(entry), std::move(entry));
  std::map<std::string, int64_t> start_by_key;
  size_t runs = 0;
  size_t launchers = 0;
  Bytes size = 0;
  Bytes output = 0;
  for (const auto& [written, entry] : by_last_write) {
    if (std::abs(std::exchange(start_by_key[entry.key], entry.started) - entry.started) >
        kSameRunSeconds * 1000)
      ++runs;
    size += FactsOf(entry, kEventsFile).st_size + FactsOf(entry, kMemoryFile).st_size;
    output += FactsOf(entry, kOutputFile).st_size;
    const bool is_kept =
        ++launchers <= kMostPastLaunchers && runs <= kMostPastRuns && size <= kMostHistoryBytes;
    if (is_kept && output <= kMostHistoryBytes) continue;
    if (FactsOf(entry, kEndingFile).st_size > 0 || UnixTime() - written > kSameRunSeconds)
      RemoveTree(is_kept ? entry.path + "/" + kOutputFile : entry.path);
  }
}

}  // namespace rankrun
