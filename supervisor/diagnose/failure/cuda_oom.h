#pragma once

// Tells why a GPU ran out, from PyTorch's message, the driver's list and the rank's curve.

#include "supervisor/model/gpu.h"

namespace rankrun {

// Nothing unless the traceback ends in that error, or in one that it caused.
std::optional<CudaOomMessage> ParseCudaOom(std::string_view traceback);
// Who had that GPU. Those that only the message names have no owner yet.
std::vector<GpuUser> UsersAt(CudaOomScene& scene, const DriverSample& sample);
GpuTenant TenantOf(const GpuUser& user, const RankId& failed);
// Nothing if too little is known.
std::optional<CudaOom> Diagnose(const CudaOomScene& scene);

}  // namespace rankrun
