#pragma once

// What the samplers measure, as plain values.

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/units.h"

namespace rankrun {

enum class Resource { kRam, kVram };

// What a rank's tree holds, in parts that do not overlap.
struct Usage {
  Bytes own = 0;      // the heap of the rank's largest ancestor process; for VRAM, all of it
  Bytes helpers = 0;  // other processes' heaps
  Bytes copied = 0;   // pages that helpers inherited by fork and have since written to
  Bytes shared = 0;
  int helper_count = 0;
  Bytes pinned = 0;  // the part of `own` that CUDA has pinned, which Linux counts as shared

  Bytes total() const { return own + helpers + copied + shared; }
};

inline Usage Difference(const Usage& later, const Usage& earlier) {
  return {later.own - earlier.own,
          later.helpers - earlier.helpers,
          later.copied - earlier.copied,
          later.shared - earlier.shared,
          later.helper_count,
          later.pinned - earlier.pinned};
}

// One rank's RAM by the kernel's cheap counters.
struct MemorySample {
  Instant at;
  Usage usage;               // the last exact reading, plus growth that is certain to be the rank's
  Bytes upper_estimate = 0;  // also with the pages that it may have copied since
  Bytes unmeasured = 0;      // growth of shared memory that may be in any rank's segments
  bool is_exact = false;     // a reading would tell no more
  bool has_changed = false;  // since the last reading
  int processes = 0;
};

// A walk of every page of one rank.
struct MemoryReading {
  MemorySample before;
  MemorySample after;
  bool is_valid = true;  // not if processes ended meanwhile, as pages may then count twice
  bool was_frozen = false;
  Duration cost{};  // in CPU time, with the next
  Duration cost_of_segments{};
};

// Running totals of the processes that a rank has now.
struct RankSample {
  MemorySample memory;
  char state = '?';
  Duration cpu{};
  int64_t faults = 0;
  Bytes written = 0;      // by the main threads of the rank itself and its wrapper
  Bytes transferred = 0;  // by all; only if asked for
};

// Memory that can run out: the machine, a cgroup, a Slurm step or /dev/shm.
struct PoolSample {
  std::string name;
  bool is_machine = false;
  Bytes limit = 0;
  Bytes available = 0;
  Bytes held = 0;  // by all processes together
};

// A process as the driver lists it. The pid may be of another PID namespace.
struct GpuUser {
  pid_t pid = 0;
  std::optional<Bytes> used;
  std::optional<int> rank;  // in whose tree it is
  bool is_alive = true;
  bool is_mps_server = false;
  bool was_of_job = false;  // it is dead, and the job had this pid a moment ago
};

struct GpuSample {
  int index = 0;
  std::optional<Bytes> total;
  std::optional<Bytes> used;
  std::vector<GpuUser> users;
  bool is_visible = true;  // under the job's CUDA_VISIBLE_DEVICES
  int ordinal = 0;         // CUDA's number for it, if it is visible
  bool is_of_job = true;   // by custom, local rank N takes visible GPU N
  bool has_mig = false;
  std::string listing_problem;
  int64_t throttle_reasons = 0;
};

struct DriverSample {
  Instant at;
  std::vector<GpuSample> gpus;

  const GpuSample* Find(int index) const {
    for (const GpuSample& gpu : gpus) {
      if (gpu.index == index) return &gpu;
    }
    return nullptr;
  }
};

}  // namespace rankrun
