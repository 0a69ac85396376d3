#pragma once

// Where a user's past runs are kept: a folder for each launcher, named TIME-KEY-ID. The launchers
// of one job have the same KEY. No two write to one file, so many nodes can share a home.

#include <optional>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/units.h"
#include "host/environment.h"

namespace rankrun {

inline constexpr const char* kEndingFile = "ending.json";
inline constexpr int kEndingVersion = 1;

inline constexpr size_t kMostPastRuns = 100;
inline constexpr size_t kMostPastLaunchers = 2000;
inline constexpr Bytes kMostHistoryBytes = 256 * kMiB;  // and as much again of the ranks' output

struct HistoryEntry {
  std::string path;
  int64_t started = 0;  // Unix time, in milliseconds
  std::string key;
  std::string id;
};

// It touches no disk.
Result<std::string> HistoryFolder(const Environment& environment);
// `job` is what all nodes of the job, and few others, have in common; empty for a job of one node.
std::string NewHistoryEntry(const std::string& folder, const std::string& job,
                            const std::string& id);
Status CheckHomeIsOurs(const std::string& folder, const Environment& environment);
Status MakeHistoryFolder(const std::string& folder, const Environment& environment);
// Newest first.
std::vector<HistoryEntry> ListHistory(const std::string& folder);
// When it was last written to, in Unix time.
double LastWritten(const HistoryEntry& entry);
// Removes the oldest beyond the limits, but none that may still be running.
void PruneHistory(const std::string& folder);

}  // namespace rankrun
