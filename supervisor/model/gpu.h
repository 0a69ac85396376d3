#pragma once

// What the driver and PyTorch say of the GPUs, and what is found from that.

#include <set>

#include "supervisor/model/known_failures.h"
#include "supervisor/model/memory.h"

namespace rankrun {

// A process as the driver lists it. The pid may be of another PID namespace.
struct GpuUser {
  pid_t pid = 0;
  std::optional<Bytes> used;
  std::optional<RankId> owner;  // the nearest rank at or above it
  bool is_alive = true;
  bool is_mps_server = false;
  bool was_of_job = false;  // it is dead, and the job had this pid a moment ago
  std::string description;  // only in the first sample

  bool IsOf(const RankId& rank) const {
    return owner && (owner->row == rank.row || owner->slot == rank.row);
  }
};

// An error event of the driver's.
struct Xid {
  int number = 0;
  int gpu = 0;
  std::string host;

  bool operator==(const Xid&) const = default;
};
RANKRUN_FIELDS(Xid, number, gpu, host)

// The GPU on which a rank has failed.
struct RanksGpu {
  int index = 0;
  std::string uuid;
  std::string host;
  std::vector<int> xids;  // of this attempt

  bool has_failed() const {
    return std::ranges::any_of(
        xids, [](int xid) { return KnownXidNumbered(xid).of == FailureClass::kNode; });
  }
};
RANKRUN_FIELDS(RanksGpu, index, uuid, host, xids)

// How a node's ranks are spread over its GPUs.
struct GpuLayout {
  std::map<int, std::set<int>> ranks_by_gpu;  // as far as that was seen
  int ranks = 0;
  int visible_gpus = 0;
};
RANKRUN_FIELDS(GpuLayout, ranks_by_gpu, ranks, visible_gpus)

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
  int mhz = 0;
  std::optional<int> minor;  // of its device file
  // Of that file. The first is known only while a budget has no figures, and where such files have
  // their usual names; the second only when a wait for memory is given up.
  std::optional<bool> is_open_in_job;
  std::vector<std::string> holders;
  std::string uuid;
};

struct DriverSample {
  Instant at;
  std::vector<GpuSample> gpus;
  Duration took{};
  std::vector<Xid> xids;
  bool has_unified_memory = false;  // the GPUs take the machine's

  const GpuSample* Find(int index) const {
    const auto found = std::ranges::find(gpus, index, &GpuSample::index);
    return found == gpus.end() ? nullptr : &*found;
  }
  // The one that has most of its memory.
  const GpuSample* GpuOf(const RankId& rank) const {
    std::pair<Bytes, const GpuSample*> most(-1, nullptr);
    for (const GpuSample& gpu : gpus) {
      for (const GpuUser& user : gpu.users) {
        if (user.IsOf(rank) && user.used.value_or(0) > most.first)
          most = {user.used.value_or(0), &gpu};
      }
    }
    return most.second;
  }
};

struct VramUnenforced {
  enum class Reason {
    kNoDriver,
    kNoAnswer,
    kNeverAnswered,
    kListingFails,
    kNoFigures,
    kOtherPids,
    kUnlistedGrowth,
    kUnknownSize
  };

  Reason reason = Reason::kNoDriver;
  std::string problem;  // in the driver's or the probe's words
  int gpu = 0;
  Bytes growth = 0;
};

// Others had much of it before the job began.
struct BusyGpu {
  GpuSample gpu;
  Bytes used = 0;
};

// For a dead process of the job.
struct HeldGpuMemory {
  GpuSample gpu;
  GpuUser user;
};

// By GPU, beyond what there was at the start.
struct UnattributedGpuMemory {
  std::map<int, Bytes> by_gpu;
};

// PyTorch's error. Any of its sentences may be absent.
struct CudaOomMessage {
  std::optional<Bytes> requested;
  std::optional<int> gpu;  // CUDA's number
  std::optional<Bytes> capacity;
  std::optional<Bytes> free;
  std::optional<Bytes> allowed;  // by set_per_process_memory_fraction
  std::optional<Bytes> in_use;   // by this process, with what is not PyTorch's
  std::optional<Bytes> allocated;
  std::optional<Bytes> unallocated;  // but reserved
  std::map<pid_t, Bytes> processes;  // in a container, the host's pids, and this process among them
  std::string variable = "PYTORCH_CUDA_ALLOC_CONF";
};
RANKRUN_FIELDS(CudaOomMessage, requested, gpu, capacity, free, allowed, allocated, unallocated,
               variable)

struct GpuTenant {
  enum class Kind { kSelf, kPeer, kOutsider, kUnknown };

  Kind kind = Kind::kUnknown;
  pid_t pid = 0;
  Bytes used = 0;
  std::optional<int> rank;  // a peer's
  std::string description;  // an outsider's, with the next
  std::string user;
};
RANKRUN_FIELDS(GpuTenant, kind, pid, used, rank, description, user)

// What the driver has listed for a rank over time.
struct VramCurve {
  std::map<int, Bytes> by_gpu;
  std::optional<Trend> trend;
  std::optional<Leak> leak;  // that has led to its peak
  std::optional<GrowthCause> grows;
  std::optional<Leak> forecast;  // the latest that was to fill the GPU or the budget
};

// All that is known when a rank has run out of GPU memory.
struct CudaOomScene {
  CudaOomMessage message;
  std::vector<GpuTenant> tenants;  // of that GPU
  VramCurve curve;
  std::optional<Duration> trained_for;
  bool has_expandable_segments = false;
  bool has_history = true;  // a log has none
};

// Where two causes are named, too little was seen to tell them apart.
struct CudaOom {
  enum class Kind {
    kAbsurdRequest,
    kLeak,
    kOutsiders,
    kPeers,
    kUnnamedOthers,
    kFraction,
    kHadRoom,
    kFragmentation,
    kNotPyTorch,
    kLeakOrPeak,
    kLeakOrLoading,
    kNeverFitted,
    kNeverFittedOrPeak,
    kTooSoonToTell,
    kPeak,
    kNoHistory
  };

  Kind kind = Kind::kNeverFitted;
  std::vector<GpuTenant> culprits;  // largest first
  Bytes held = 0;                   // by them, or by what else is to blame
  CudaOomMessage message;
  Trend trend;
  std::optional<Duration> trained_for;
  std::optional<GrowthCause> grows;
};
RANKRUN_FIELDS(CudaOom, kind, culprits, held, message, trend, trained_for, grows)

}  // namespace rankrun
