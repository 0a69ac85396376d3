#include "tests/simgpu/cuda/streams.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <utility>

#include "tests/simgpu/cuda/graphs.h"

struct CUstream_st {
  int device = simgpu::CurrentDevice();
  int priority = 0;
  std::mutex lock;
  std::condition_variable has_work;
  std::deque<simgpu::Work> queue;
  std::atomic<int64_t> given = 0;
  std::atomic<int64_t> done = 0;
  std::atomic<cudaGraph_t> graph = nullptr;
};

struct CUevent_st {
  std::atomic<std::shared_ptr<simgpu::Mark>> mark;
};

namespace simgpu {
namespace {

// NVIDIA does not document the depth of the launch queue. Profiles show about this.
constexpr int64_t kQueueDepth = 1024;

struct Streams {
  std::mutex lock;
  std::map<int, CUstream_st> defaults;  // by device
  std::vector<cudaStream_t> used;
};

cudaStream_t Resolve(cudaStream_t stream) {
  if (stream != nullptr && stream != cudaStreamLegacy && stream != cudaStreamPerThread)
    return stream;
  auto& streams = Lasting<Streams>();
  const std::lock_guard held(streams.lock);
  return &streams.defaults[CurrentDevice()];
}

void Serve(cudaStream_t stream) {
  CurrentDevice() = stream->device;
  for (;; ++stream->done) {
    std::unique_lock held(stream->lock);
    stream->has_work.wait(held, [&] { return !stream->queue.empty(); });
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    held.unlock();
    if (!IsPoisoned()) work();
  }
}

// Under cudaDeviceScheduleAuto, the default, a thread that waits keeps its core busy.
cudaError_t SpinUntil(const std::function<bool()>& is_over) {
  while (!is_over() && !IsPoisoned()) sched_yield();
  return Fail(StickyError());
}

cudaError_t Drain(cudaStream_t stream) {
  return SpinUntil([stream, given = stream->given.load()] { return stream->done >= given; });
}

// What every call that asks about the GPU's progress checks first.
cudaError_t MayAsk(cudaGraph_t about) {
  SIMGPU_TRY(StartCuda());
  SIMGPU_TRY(StickyError());
  return IsCapturing(about) ? Invalidate(about) : RefuseDuringCapture();
}

}  // namespace

cudaError_t Enqueue(cudaStream_t stream, Work work) {
  SIMGPU_TRY(UseContext());
  stream = Resolve(stream);
  if (cudaGraph_t graph = CaptureOf(stream)) return Capture(graph, std::move(work));
  SIMGPU_TRY(SpinUntil([stream] { return stream->given - stream->done < kQueueDepth; }));
  const std::lock_guard held(stream->lock);
  if (stream->given++ == 0) {
    StartThread("simgpu-stream", [stream] { Serve(stream); });
    const std::lock_guard listed(Lasting<Streams>().lock);
    Lasting<Streams>().used.push_back(stream);
  }
  stream->queue.push_back(std::move(work));
  stream->has_work.notify_one();
  return cudaSuccess;
}

cudaError_t RecordMark(cudaStream_t stream, std::shared_ptr<Mark>& mark) {
  mark = std::make_shared<Mark>();
  mark->graph = CaptureOf(stream);
  if (mark->graph != nullptr) return cudaSuccess;
  return Enqueue(stream, [mark] {
    mark->reached_at = Clock::now();
    mark->is_reached = true;
    mark->is_reached.notify_all();
  });
}

cudaError_t MakeStreamAwait(cudaStream_t stream, const std::shared_ptr<Mark>& mark) {
  if (mark && IsCapturing(mark->graph)) JoinCapture(stream, mark->graph);
  // A graph runs its work in the order of the calls, which respects every wait within it.
  if (!mark || mark->graph != nullptr || mark->is_reached || CaptureOf(stream) != nullptr)
    return Fail(StickyError());
  return Enqueue(stream, [mark] { mark->is_reached.wait(false); });
}

cudaError_t AwaitMark(const std::shared_ptr<Mark>& mark) {
  return SpinUntil([&] { return !mark || mark->graph != nullptr || mark->is_reached; });
}

cudaGraph_t CaptureOf(cudaStream_t stream) {
  cudaGraph_t graph = Resolve(stream)->graph;
  return IsCapturing(graph) ? graph : nullptr;
}

void JoinCapture(cudaStream_t stream, cudaGraph_t graph) { Resolve(stream)->graph = graph; }

}  // namespace simgpu

using namespace simgpu;

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int priority) {
  SIMGPU_TRY(UseContext());
  *stream = new CUstream_st{.priority = priority};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = Resolve(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  SIMGPU_TRY(MayAsk(CaptureOf(stream)));
  stream = Resolve(stream);
  return stream->done == stream->given ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  SIMGPU_TRY(MayAsk(CaptureOf(stream)));
  return Drain(Resolve(stream));
}

cudaError_t cudaDeviceSynchronize() {
  SIMGPU_TRY(UseContext());
  SIMGPU_TRY(RefuseDuringCapture());
  std::unique_lock held(Lasting<Streams>().lock);
  const std::vector<cudaStream_t> used = Lasting<Streams>().used;
  held.unlock();
  for (cudaStream_t stream : used) {
    if (stream->device == CurrentDevice()) Drain(stream);
  }
  return Fail(StickyError());
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return Enqueue(stream, [=] { function(argument); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  SIMGPU_TRY(UseContext());
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::shared_ptr<Mark> mark;
  SIMGPU_TRY(RecordMark(stream, mark));
  event->mark = mark;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return MakeStreamAwait(stream, event->mark);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::shared_ptr<Mark> mark = event->mark;
  SIMGPU_TRY(MayAsk(mark ? mark->graph : nullptr));
  return !mark || mark->graph != nullptr || mark->is_reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const std::shared_ptr<Mark> mark = event->mark;
  SIMGPU_TRY(MayAsk(mark ? mark->graph : nullptr));
  return AwaitMark(mark);
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const std::shared_ptr<Mark> first = start->mark;
  const std::shared_ptr<Mark> last = end->mark;
  if (!first || !last) return Fail(cudaErrorInvalidResourceHandle);
  if (!first->is_reached || !last->is_reached) return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(last->reached_at - first->reached_at).count();
  return Fail(StickyError());
}

// No other process can open the handle. What matters is the segment that the driver makes for it.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t /*event*/) {
  *handle = {};
  snprintf(handle->reserved, sizeof handle->reserved, "/cuda.shm.%x.%x.1", getuid(), getpid());
  const int fd = shm_open(handle->reserved, O_RDWR | O_CREAT, 0600);
  const bool is_mapped = ftruncate(fd, 2 * kMiB) == 0 &&
                         mmap(nullptr, 2 * kMiB, PROT_READ, MAP_SHARED, fd, 0) != MAP_FAILED;
  return is_mapped ? cudaSuccess : Fail(cudaErrorOperatingSystem);
}
