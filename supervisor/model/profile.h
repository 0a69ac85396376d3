#pragma once

// Where a rank's time has gone while `rankrun profile` watched, and what is found from that.

#include <array>
#include <map>
#include <set>

#include "supervisor/model/rank_id.h"
#include "supervisor/model/stacks.h"

namespace rankrun {

// What a rank's main thread is doing. While its GPU has work, only saving is more than kGpu.
enum class Occupation { kLoader, kPython, kCompute, kGpu, kPeers, kSaving };
inline constexpr std::array kOccupations = {Occupation::kLoader,  Occupation::kPython,
                                            Occupation::kCompute, Occupation::kGpu,
                                            Occupation::kPeers,   Occupation::kSaving};

// One sample of a main thread, which stands for the time since the one before.
struct Glance {
  std::vector<Frame> frames;  // innermost first; never empty
  bool on_gpu = false;
  bool is_held_up = false;  // by its GPU or, without one, by its peers
  bool had_gil = false;
  Duration time{};
  Duration ran{};
  Duration queued{};
};

Occupation OccupationOf(const Glance& glance);

struct LineUse {
  Occupation occupation = Occupation::kPython;
  Frame frame;  // none for those that there was no room for
  Duration time{};
  Duration ready{};  // the part in which it ran, or would have
};
RANKRUN_FIELDS(LineUse, occupation, frame, time, ready)

// Each is its frames, outermost first, as lines of "function<tab>file<tab>line".
using FoldedStacks = std::map<std::string, Duration>;

struct Cores {
  double allowed = 0;
  double used = 0;  // by the job
  double idle = 0;
};
RANKRUN_FIELDS(Cores, allowed, used, idle)

// A rank's count of steps, and when it took the last, by its node's clock.
struct StepCount {
  int64_t steps = 0;
  Duration at{};
};
RANKRUN_FIELDS(StepCount, steps, at)

struct RankProfile {
  RankId id;
  bool on_gpu = false;
  Duration lasted{};
  Duration queued{};
  std::vector<LineUse> lines;        // all of its time
  std::vector<LineUse> batch_lines;  // that make its batches, in its workers or in itself
  StepCount first_step;
  StepCount last_step;
  int workers = 0;
  int new_workers = 0;
  double delay_share = 0;                // for which the others are known to wait for it
  std::optional<double> in_collectives;  // a share of its GPU's time, if NCCL's timing is on
  Cores cores;                           // of its node
  FoldedStacks stacks;
  FoldedStacks worker_stacks;

  void AddOwn(const Glance& glance, bool with_stack);
  void AddOfWorker(const Glance& glance, bool with_stack);
  void NoteSteps(const StepCount& count);
  void Add(const RankProfile& later);
};
RANKRUN_FIELDS(RankProfile, id, on_gpu, lasted, queued, lines, batch_lines, first_step, last_step,
               workers, new_workers, delay_share, in_collectives, cores, stacks, worker_stacks)

struct Shares {
  std::array<double, kOccupations.size()> values{};

  double& operator[](Occupation one) { return values.at(static_cast<size_t>(one)); }
  double operator[](Occupation one) const { return values.at(static_cast<size_t>(one)); }
};

struct LineShare {
  Frame frame;
  double share = 0;
  bool is_blocked = false;  // it sleeps or waits there, rather than computes
};

// The one thing that holds the job up most.
struct Bottleneck {
  // Why a loader is late.
  enum class Loading { kInRank, kWorkersAreBusy, kWorkersStart, kWorkersAreIdle };

  Occupation occupation = Occupation::kCompute;
  bool lacks_cores = false;  // which is then the reason for that occupation's share
  double share = 0;
  std::set<int> ranks;  // if the others wait for these
  double others_wait = 0;
  std::optional<LineShare> line;  // its share is of that occupation's time
  Loading loading = Loading::kInRank;
  Cores cores;
  std::optional<double> in_collectives;
};

struct Breakdown {
  std::map<int, Shares> ranks;
  Shares mean;
  bool on_gpu = false;
  std::optional<double> steps_per_second;
  double queued = 0;                   // ready to run, and without a core
  std::vector<LineShare> lines;        // of the ranks' time, busiest first
  std::vector<LineShare> batch_lines;  // of the time spent making batches
  Bottleneck bottleneck;
};

}  // namespace rankrun
