#pragma once

#include "supervisor/history/history.h"
#include "supervisor/model/snapshot.h"
#include "supervisor/report/wording/pace.h"
#include "supervisor/status/cells.h"

namespace rankrun {

// All that is known of one rank.
struct RankFacts {
  const Rank& of;
  Instant now;
  RankSample sample;
  Outlook ram;
  std::optional<Outlook> vram;

  std::optional<GrowthCause> ram_grows;
  std::optional<GrowthCause> vram_grows;
  int loader_renewals = 0;
  std::optional<RankPace> pace;
  PaceFigures steps;  // lately
  std::optional<double> loader_seconds;
  std::optional<int> gpu;
};

// One thing that is told of each rank, and where it is told. Names are public interface.
struct Figure {
  struct Column {
    const char* title = nullptr;
    int importance = 0;  // the least is left out first on a narrow screen
    Cell (*format)(const Json& value, const Json& rank) = nullptr;
  };
  struct Metric {
    const char* name = nullptr;  // after rankrun_rank_
    const char* help = nullptr;
  };

  const char* key;  // in the JSON of status; null where it is unknown
  Json (*value)(const RankFacts&);
  Column column;
  Metric metric;
  Bytes MemoryPoint::*history = nullptr;
};

std::span<const Figure> AllFigures();
Json FiguresOf(const RankFacts& facts);
MemoryPoint MemoryPointOf(const Json& figures);

}  // namespace rankrun
