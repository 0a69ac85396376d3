#pragma once

// What is found about a rank's memory.

#include <map>

#include "supervisor/model/census.h"
#include "supervisor/model/rank_id.h"
#include "supervisor/model/samples.h"

namespace rankrun {

// How the floor of a curve rose over the latest stretch of time.
struct Trend {
  Duration over{};
  double bytes_per_second = 0;
  Usage growth;  // of each part
};
RANKRUN_FIELDS(Trend, over, bytes_per_second, growth)

struct Leak {
  Trend trend;
  Duration time_to_limit{};
  bool is_before_steps = false;
};
RANKRUN_FIELDS(Leak, trend, time_to_limit, is_before_steps)

// When the present use came about.
enum class Onset { kLastSeconds, kStartUp, kEarlier };

// Where a rank's use of one resource is heading.
struct Outlook {
  Bytes used = 0;
  Bytes budget = 0;
  std::optional<Bytes> room;
  std::optional<double> bytes_per_second;
  Bytes room_on_node = 0;  // its share of what is left
};

// One rank's use of one resource at one moment.
struct MemoryUse {
  Resource resource = Resource::kRam;
  RankId of;
  Usage usage;
  std::optional<Trend> trend;
  std::map<int, Bytes> by_gpu;  // empty where the GPU takes the machine's memory
  Bytes whole = 0;  // if not 0, the finding is about the whole command, which holds this much
  Onset onset = Onset::kLastSeconds;
  // From the agents.
  std::optional<GrowthCause> grows;
  bool has_renewable_loaders = false;
  bool has_persistent_loaders = false;
  // Which flags were given.
  bool has_budget = false;
  bool recycles = false;
  bool renews = false;
  bool watches_saves = false;

  Bytes total() const { return whole > 0 ? whole : usage.total(); }
};
RANKRUN_FIELDS(MemoryUse, resource, of, usage, trend, by_gpu, whole, onset, grows,
               has_renewable_loaders, has_persistent_loaders, has_budget, recycles, renews,
               watches_saves)

enum class Crossing { kWarning, kRecycle, kOver };

struct BudgetCrossed {
  Crossing crossing = Crossing::kWarning;
  MemoryUse use;
  Bytes budget = 0;
  bool is_enforced = true;
  bool climbed_steeply = false;
};
RANKRUN_FIELDS(BudgetCrossed, crossing, use, budget, is_enforced, climbed_steeply)

// It would pass a limit before the next save.
struct OutgrowsSaves {
  enum class Limit { kRecycleAt, kBudget, kNode };

  MemoryUse use;
  Bytes budget = 0;
  Limit limit = Limit::kRecycleAt;
};
RANKRUN_FIELDS(OutgrowsSaves, use, budget, limit)

struct LeakFound {
  enum class Limit { kBudget, kPool, kShm, kGpu };

  MemoryUse use;
  Leak leak;
  Limit limit = Limit::kBudget;
  Bytes size = 0;  // of the limit
  std::string pool;
  int gpu = 0;
};
RANKRUN_FIELDS(LeakFound, use, leak, limit, size, pool, gpu)

struct Shortage {
  PoolSample pool;
  Bytes floor = 0;
  Bytes job_total = 0;
  // The rank to kill, and all that it holds there. None if others are to blame.
  std::optional<MemoryUse> victim;
  Bytes victim_total = 0;
};
RANKRUN_FIELDS(Shortage, pool, floor, job_total, victim, victim_total)

struct OomKill {
  bool of_helper = false;
  bool by_budget = false;  // the rank's own cgroup ran out
  Bytes peak = 0;
  Bytes budget = 0;
  MemoryUse largest;
  PoolSample pool;  // that with the lowest limit
};
RANKRUN_FIELDS(OomKill, of_helper, by_budget, peak, budget, largest, pool)

// A rank is over --renew-loaders-at. It is repeated for as long as that holds.
struct RenewalDue {
  MemoryUse use;
  Bytes limit = 0;  // the budget, or else the rank's share of the node
  int row = 0;      // that is over it
  bool has_workers = false;
  std::optional<Bytes> frees_only;  // if that is too little to be worth it
};
RANKRUN_FIELDS(RenewalDue, use, limit, row, has_workers, frees_only)

// A loader worker's answer to being asked to renew itself.
struct RenewalAnswer {
  int64_t worker = 0;
  int64_t parent = 0;
  int slot = 0;
  bool was_renewed = false;
  Bytes growth = 0;
  std::string dataset;
  std::string obstacle;  // if its loader is left alone for good, in the agent's words
};

// /proc hides it, so that it cannot be measured.
struct HiddenProcess {
  RankId of;
  pid_t pid = 0;
};
RANKRUN_FIELDS(HiddenProcess, of, pid)

struct StateDeleted {
  std::string folder;
};
RANKRUN_FIELDS(StateDeleted, folder)

}  // namespace rankrun
