#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/environment.h"
#include "host/gpu/gpu.h"
#include "host/process/numa.h"
#include "launcher/options/values.h"

namespace rankrun {

// Answers the options that depend on this machine's accelerators. It asks the driver at most
// once, and only if an option needs it.
class Devices {
 public:
  explicit Devices(const Environment& environment) : environment_(environment) {}

  Result<int> CountRanks(const RankCount& wanted);
  bool AreAllOtherMakers();
  // Each rank's CUDA_VISIBLE_DEVICES under --virtual-local-rank.
  Result<std::vector<std::string>> OnePerRank(int ranks) const;
  Result<std::vector<CpuSet>> CpusPerRank(NumaBinding binding, int ranks);

 private:
  const GpuSnapshot& Visible();
  int CountOtherMakers() const;
  int AskTorch(const std::string& module) const;

  const Environment& environment_;
  std::optional<GpuSnapshot> visible_;
};

}  // namespace rankrun
