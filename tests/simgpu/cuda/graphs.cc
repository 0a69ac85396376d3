#include "tests/simgpu/cuda/graphs.h"

#include <mutex>
#include <set>
#include <thread>
#include <utility>

// Never freed, because streams and events go on pointing to it.
struct CUgraph_st {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  std::atomic<bool> is_capturing = true;
  std::atomic<bool> is_invalid = false;
  std::vector<simgpu::Work> works;
};

namespace simgpu {
namespace {

struct Captures {
  std::mutex lock;
  std::set<cudaGraph_t> open;
};

thread_local cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;

}  // namespace

bool IsCapturing(cudaGraph_t graph) { return graph != nullptr && graph->is_capturing; }

cudaError_t Capture(cudaGraph_t graph, Work work) {
  if (graph->is_invalid) return Fail(cudaErrorStreamCaptureInvalidated);
  const std::lock_guard held(Lasting<Captures>().lock);
  graph->works.push_back(std::move(work));
  return cudaSuccess;
}

cudaError_t Invalidate(cudaGraph_t graph) {
  graph->is_invalid = true;
  return cudaErrorStreamCaptureUnsupported;
}

cudaError_t RefuseDuringCapture() {
  if (mode_of_thread == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  const std::lock_guard held(Lasting<Captures>().lock);
  for (cudaGraph_t graph : Lasting<Captures>().open) {
    if (graph->thread == std::this_thread::get_id()
            ? graph->mode != cudaStreamCaptureModeRelaxed
            : graph->mode == cudaStreamCaptureModeGlobal && mode_of_thread == graph->mode)
      return Invalidate(graph);
  }
  return cudaSuccess;
}

}  // namespace simgpu

using namespace simgpu;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_of_thread);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (stream == nullptr) return Fail(cudaErrorStreamCaptureUnsupported);
  auto* graph = new CUgraph_st{mode};
  JoinCapture(stream, graph);
  const std::lock_guard held(Lasting<Captures>().lock);
  Lasting<Captures>().open.insert(graph);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* captured) {
  cudaGraph_t graph = CaptureOf(stream);
  if (graph == nullptr) return Fail(cudaErrorIllegalState);
  const std::lock_guard held(Lasting<Captures>().lock);
  Lasting<Captures>().open.erase(graph);
  graph->is_capturing = false;
  *captured = graph->is_invalid ? nullptr : graph;
  return graph->is_invalid ? Fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  cudaGraph_t graph = CaptureOf(stream);
  *status = graph == nullptr    ? cudaStreamCaptureStatusNone
            : graph->is_invalid ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/, size_t* count) {
  if (id != nullptr) *id = reinterpret_cast<uintptr_t>(CaptureOf(stream));
  if (graph != nullptr) *graph = CaptureOf(stream);
  if (count != nullptr) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t GetCaptureInfoOfCuda11(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                   unsigned long long* id) asm("cudaStreamGetCaptureInfo");
cudaError_t GetCaptureInfoOfCuda11(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                   unsigned long long* id) {
  return cudaStreamGetCaptureInfo(stream, status, id);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  *count = graph->works.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return Enqueue(stream, [graph = reinterpret_cast<cudaGraph_t>(runnable)] {
    for (const Work& work : graph->works) {
      if (!IsPoisoned()) work();
    }
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t /*graph*/) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t /*runnable*/) { return cudaSuccess; }
