#pragma once

#include <atomic>
#include <chrono>
#include <memory>

#include "tests/simgpu/cuda/context.h"

// A stream is a thread with a queue. Calls return at once, and the host spins while it waits.
namespace simgpu {

using Clock = std::chrono::steady_clock;
using Work = std::function<void()>;

// A place in a stream, as an event records it.
struct Mark {
  std::atomic<bool> is_reached = false;
  Clock::time_point reached_at;
  cudaGraph_t graph = nullptr;  // if it was recorded in a capture
};

// The caller spins while the stream's queue is full.
cudaError_t Enqueue(cudaStream_t stream, Work work);
cudaError_t RecordMark(cudaStream_t stream, std::shared_ptr<Mark>& mark);
cudaError_t MakeStreamAwait(cudaStream_t stream, const std::shared_ptr<Mark>& mark);
cudaError_t AwaitMark(const std::shared_ptr<Mark>& mark);

// The graph that this stream's work goes into, if it is being captured.
cudaGraph_t CaptureOf(cudaStream_t stream);
void JoinCapture(cudaStream_t stream, cudaGraph_t graph);

}  // namespace simgpu
