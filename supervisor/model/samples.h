#pragma once

// What the samplers measure, as plain values.

#include <sys/types.h>

#include "base/json_fields.h"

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
RANKRUN_FIELDS(Usage, own, helpers, copied, shared, helper_count, pinned)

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
  bool is_valid = true;  // not if processes came or went meanwhile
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
  uint64_t caught_signals =
      0;                  // by any of them, as far as that is not ruled out; bit N-1 for signal N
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
RANKRUN_FIELDS(PoolSample, name, is_machine, limit, available, held)

// One process of a rank, as an inspection finds it.
struct ProcessSample {
  pid_t pid = 0;
  std::string description;  // only once all ranks have exited
  char state = '?';
  Bytes read = 0;   // from anywhere, as when it imports or makes a checksum
  Bytes moved = 0;  // what it has written, or read from a disk
  Bytes sent = 0;   // over TCP, either way, since the inspection before
};

}  // namespace rankrun
