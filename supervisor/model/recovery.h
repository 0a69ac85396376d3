#pragma once

// What a job goes by when it restarts.

#include "supervisor/model/gpu.h"

namespace rankrun {

// How far an attempt got.
struct Reach {
  int64_t steps = 0;  // backward passes, of the rank that has made the fewest
  Duration lasted{};

  bool operator==(const Reach&) const = default;
};
RANKRUN_FIELDS(Reach, steps, lasted)

// An old driver counts what it reserves on an idle GPU as used.
inline constexpr Bytes kIdleGpu = 1 * kGiB;

// A GPU that the ranks can see. A list of them is in CUDA's order.
struct GpuSeat {
  int index = 0;  // the driver's
  std::string uuid;
  std::string name;  // in CUDA_VISIBLE_DEVICES
  bool is_used = false;
  bool is_free = false;  // of everyone else
};

// As CUDA_VISIBLE_DEVICES.
inline std::string NamesOf(const std::vector<GpuSeat>& seats) {
  std::string names;
  for (const GpuSeat& seat : seats) names += (names.empty() ? "" : ",") + seat.name;
  return names;
}

// One that has had a hardware error.
struct BadGpu {
  int index = 0;
  std::string uuid;
  std::vector<int> xids;
  std::optional<int> spare;  // that has taken its place

  bool operator==(const BadGpu&) const = default;
};
RANKRUN_FIELDS(BadGpu, index, uuid, xids, spare)

// What a node has found of its own hardware in an attempt that failed.
struct Fitness {
  std::vector<BadGpu> gpus;
  std::string fault;  // the row among the known failures, of one that is no single GPU's

  bool operator==(const Fitness&) const = default;
};
RANKRUN_FIELDS(Fitness, gpus, fault)

// A node that is to run no rank again.
struct BadNode {
  std::string host;
  std::string slurm_name;
  std::string why;
  bool has_namesakes = false;  // among the launchers, so that its name does not tell it

  bool operator==(const BadNode&) const = default;
};
RANKRUN_FIELDS(BadNode, host, slurm_name, why, has_namesakes)

// What has to clear on one node before a restart is worth trying.
struct Blockage {
  int node_rank = 0;
  std::string disk;        // a path on it; empty if it is a GPU that others hold
  std::optional<int> gpu;  // CUDA's number, if it is known
  // The room that is needed, or else what the others may keep. With 0, they must have gone.
  Bytes bytes = 0;
  bool needs_change = false;  // it looked clear last time, and was not

  bool operator==(const Blockage&) const = default;
};
RANKRUN_FIELDS(Blockage, node_rank, disk, gpu, bytes, needs_change)

// What --unattended has learnt from the attempts so far.
struct Lessons {
  int forgiven = 0;  // restarts that progress has made up for
  int saves = 0;
  std::string save_name;
  Reach furthest;  // beyond that save
  int64_t last_steps = 0;
  int echoes = 0;     // attempts in a row that have made as many steps as the last, and one save
  std::string error;  // of the last failure, unless progress has followed
  bool times_nccl = false;
  bool blocks_launches = false;
  std::optional<int> moved_rank;  // whose node was last left out for its hangs
  std::vector<BadNode> exclusions;

  bool operator==(const Lessons&) const = default;
};
RANKRUN_FIELDS(Lessons, forgiven, saves, save_name, furthest, last_steps, echoes, error, times_nccl,
               blocks_launches, moved_rank, exclusions)

// From `rankrun restart` or `rankrun stop`.
struct Order {
  bool is_stop = false;
  bool is_immediate = false;
  // When it was given.
  int round = 0;
  int saves = 0;

  bool operator==(const Order&) const = default;
};
RANKRUN_FIELDS(Order, is_stop, is_immediate, round, saves)

}  // namespace rankrun
