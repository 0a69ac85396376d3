#pragma once

#include "host/gpu/gpu.h"

namespace rankrun {

// Asks the NVIDIA driver, loading libnvidia-ml.so.1 on first use. Any call into it may block for
// ever, so only the GPU probe's process does this: see gpu_probe.h.
GpuSnapshot QueryNvml();

}  // namespace rankrun
