#pragma once

// What the memory detectors find. report/memory_diagnosis.h puts it into words.

#include <map>
#include <optional>
#include <string>

#include <variant>
#include "supervisor/policy/detectors/budget_gauge.h"
#include "supervisor/policy/detectors/forecast.h"
#include "supervisor/policy/detectors/growth.h"
#include "supervisor/policy/python_process.h"

namespace rankrun {

// One rank's use of one resource at one moment.
struct MemorySnapshot {
  Resource resource = Resource::kRam;
  int rank = 0;
  Usage usage;
  std::optional<Trend> trend;
  std::map<int, Bytes> by_gpu;  // empty where the GPU takes the machine's memory
  bool recycles = false;
  std::optional<InnerRank> inner;  // if that is whose it is
  Bytes whole = 0;  // if not 0, the finding is about the whole command, which holds this much
  Onset onset = Onset::kLastSeconds;
  // From the agents.
  std::optional<GrowthCause> grows;
  bool has_renewable_loaders = false;
  bool has_persistent_loaders = false;
  // Which flags were given.
  bool has_budget = false;
  bool renews = false;
  bool watches_saves = false;
};

// It is repeated for as long as it holds.
struct RenewalDue {
  MemorySnapshot snapshot;
  Bytes limit = 0;  // the budget, or else the rank's share of the node
};

struct BudgetCrossed {
  Crossing crossing = Crossing::kWarning;
  MemorySnapshot snapshot;
  Bytes budget = 0;
  bool is_enforced = true;
  bool climbed_steeply = false;
};

struct LeakFound {
  enum class Limit { kBudget, kPool, kShm, kGpu };

  MemorySnapshot snapshot;
  Leak leak;
  Limit limit = Limit::kBudget;
  Bytes size = 0;  // of the limit
  std::string pool;
  int gpu = 0;
};

// Where a rank's use of one resource is heading.
struct Outlook {
  Bytes used = 0;
  Bytes budget = 0;
  std::optional<Bytes> room;
  std::optional<double> bytes_per_second;
};

// What the driver has listed for a rank over time.
struct VramCurve {
  std::map<int, Bytes> by_gpu;
  std::optional<Trend> trend;
  std::optional<Leak> leak;  // that has led to its peak
};

// What GPUs without memory of their own have taken of the machine's.
struct UnifiedGpuUse {
  std::map<int, Outlook> by_rank;
  Bytes by_all = 0;  // strangers included
};

}  // namespace rankrun
