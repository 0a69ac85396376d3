#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>
#include "supervisor/policy/detectors/findings.h"

namespace rankrun {

// Tells why a GPU ran out, from PyTorch's message, the driver's list and the rank's curve.

// Any of the message's sentences may be absent.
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

// Nothing unless the traceback ends in that error, or in one that it caused.
std::optional<CudaOomMessage> ParseCudaOom(std::string_view traceback);

struct GpuTenant {
  enum class Kind { kSelf, kPeer, kOutsider, kUnknown };
  Kind kind = Kind::kUnknown;
  pid_t pid = 0;
  Bytes used = 0;
  std::optional<int> rank;  // a peer's
  std::string description;  // an outsider's
};

struct CudaOomScene {
  CudaOomMessage message;
  std::vector<GpuTenant> tenants;  // of that GPU
  VramCurve curve;
  std::optional<Duration> trained_for;
  bool has_expandable_segments = false;
};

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
    kClimb,
    kNeverFitted,
    kPeak
  };
  Kind kind = Kind::kNeverFitted;
  std::vector<GpuTenant> culprits;  // largest first
  Bytes held = 0;                   // by them, or by what else is to blame
};

// Nothing if too little is known.
std::optional<CudaOom> Diagnose(const CudaOomScene& scene);

}  // namespace rankrun
