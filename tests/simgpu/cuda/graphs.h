#pragma once

#include "tests/simgpu/cuda/streams.h"

// CUDA graphs: a capture keeps a stream's work, and a launch replays it.
namespace simgpu {

bool IsCapturing(cudaGraph_t graph);
cudaError_t Capture(cudaGraph_t graph, Work work);
cudaError_t Invalidate(cudaGraph_t graph);

// For the calls that CUDA deems unsafe during a capture. As cudaThreadExchangeStreamCaptureMode is
// documented, such a call breaks the thread's own capture, and in global mode any thread's.
cudaError_t RefuseDuringCapture();

}  // namespace simgpu
