#pragma once

// What a run keeps in its log folder for `rankrun report`. Both files are JSON lines, and every
// later release must read them: see docs/formats.md.

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/units.h"

namespace rankrun {

inline constexpr int kHistoryVersion = 1;
inline constexpr size_t kLongestCommand = 16 * kKiB;
inline constexpr const char* kEventsFile = "events.jsonl";
inline constexpr const char* kMemoryFile = "memory.jsonl";
// Empty, so that a full disk still takes it. It says that lines of the other two were lost.
inline constexpr const char* kGapFile = "history_has_gaps";

struct MemoryPoint {
  Bytes own = 0;
  Bytes helpers = 0;
  Bytes shared = 0;
  Bytes vram = 0;
  Bytes ram_budget = 0;
  Bytes vram_budget = 0;

  Bytes ram() const { return own + helpers + shared; }
};

// One moment of all ranks of a node.
struct MemoryRow {
  double time = 0;  // Unix time
  int attempt = 0;
  int first_rank = 0;
  std::vector<MemoryPoint> ranks;
};

Json ToJson(const MemoryRow& row);
std::optional<MemoryRow> MemoryRowFromJson(const Json& json);
// Merges rows into at most `most` even spans of time, each with every rank's highest point.
void Thin(std::vector<MemoryRow>& rows, size_t most);

}  // namespace rankrun
