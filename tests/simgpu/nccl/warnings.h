#pragma once

#include <nccl.h>

namespace simgpu {

// As NCCL's WARN: the text is kept for ncclGetLastError, and printed if NCCL_DEBUG asks for it.
// `place` is the file of NCCL's source that has this message.
[[gnu::format(printf, 3, 4)]] ncclResult_t Warn(ncclResult_t result, const char* place,
                                                const char* format, ...);
ncclResult_t CheckCuda(cudaError_t error);

// Of the real library in this process, as NCCL_VERSION counts.
int NcclVersion();

}  // namespace simgpu
