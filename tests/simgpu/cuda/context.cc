#include "tests/simgpu/cuda/context.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>

namespace simgpu {
namespace {

constexpr int64_t kContextBytes = 400 * kMiB;

struct Context {
  int file = -1;
  int64_t bytes = 0;
};

struct Contexts {
  std::recursive_mutex lock;
  std::map<int, Context> by_gpu;
  std::string unprinted;
};

std::atomic<cudaError_t> sticky_error = cudaSuccess;
bool is_forked = false;
thread_local cudaError_t last_error = cudaSuccess;

int GpuNamed(const std::string& entry, const Node& node, const std::vector<int>& order) {
  for (size_t at = 0; at < order.size() && !entry.empty(); ++at) {
    const char* kind = node.quirks.contains("mig") && entry.starts_with("MIG-") ? "MIG" : "GPU";
    if (entry == std::to_string(at) || UuidText(kind, order[at]).starts_with(entry))
      return order[at];
  }
  return -1;
}

std::vector<int> ListVisibleGpus() {
  const Node node = ReadNode();
  std::vector<int> order = node.cuda_order;
  const char* sorting = getenv("CUDA_DEVICE_ORDER");
  if (sorting != nullptr && sorting == std::string("PCI_BUS_ID"))
    std::sort(order.begin(), order.end());
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr) return order;
  std::vector<int> visible;
  std::istringstream entries(listed);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const int gpu = GpuNamed(entry, node, order);
    if (gpu < 0) break;  // an invalid entry hides all that follow
    visible.push_back(gpu);
  }
  return visible;
}

// A real process keeps these open, which is how rankrun knows the holders of a GPU.
void HoldDeviceFile(const std::string& name) { open(("/dev/" + name).c_str(), O_RDWR | O_CLOEXEC); }

cudaError_t StartOnce() {
  if (const int code = ReadNode().Enter("cuda"); code != 0) return static_cast<cudaError_t>(code);
  if (VisibleGpus().empty()) return cudaErrorNoDevice;
  HoldDeviceFile("nvidiactl");
  HoldDeviceFile("nvidia-uvm");
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  return cudaSuccess;
}

}  // namespace

void StartThread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  }).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

cudaError_t StartCuda() {
  static const cudaError_t kStarted = StartOnce();
  return is_forked ? cudaErrorInitializationError : kStarted;
}

const std::vector<int>& VisibleGpus() {
  static const auto& kGpus = *new std::vector(ListVisibleGpus());
  return kGpus;
}

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

int CurrentGpu() { return VisibleGpus().at(CurrentDevice()); }

cudaError_t UseContext() {
  SIMGPU_TRY(StartCuda());
  SIMGPU_TRY(StickyError());
  auto& contexts = Lasting<Contexts>();
  const std::lock_guard held(contexts.lock);
  const int gpu = CurrentGpu();
  if (HasContext(gpu)) return cudaSuccess;
  const Node node = ReadNode();
  if (node.gpus[gpu].is_exclusive && node.UsedOn(gpu) > 0) return cudaErrorDevicesUnavailable;
  if (node.UsedOn(gpu) + kContextBytes > node.gpus[gpu].total) return cudaErrorMemoryAllocation;
  HoldDeviceFile("nvidia" + std::to_string(node.gpus[gpu].minor));
  contexts.by_gpu[gpu].file = OpenContextFile(gpu);
  return Charge(gpu, kContextBytes);
}

bool HasContext(int gpu) {
  auto& contexts = Lasting<Contexts>();
  const std::lock_guard held(contexts.lock);
  return contexts.by_gpu.contains(gpu);
}

cudaError_t Charge(int gpu, int64_t bytes) {
  auto& contexts = Lasting<Contexts>();
  const std::lock_guard held(contexts.lock);
  const Node node = ReadNode();
  if (bytes > 0 && bytes > node.gpus[gpu].total - node.UsedOn(gpu))
    return cudaErrorMemoryAllocation;
  Context& context = contexts.by_gpu.at(gpu);
  return ftruncate(context.file, context.bytes += bytes) == 0 ? cudaSuccess
                                                              : cudaErrorOperatingSystem;
}

cudaError_t Fail(cudaError_t error) {
  if (error != cudaSuccess) last_error = error;
  return error;
}

void Poison(cudaError_t error, const std::string& printed) {
  auto& contexts = Lasting<Contexts>();
  const std::lock_guard held(contexts.lock);
  contexts.unprinted = printed;
  sticky_error = error;
}

bool IsPoisoned() { return sticky_error != cudaSuccess; }

cudaError_t StickyError() {
  if (!IsPoisoned()) return cudaSuccess;
  auto& contexts = Lasting<Contexts>();
  const std::lock_guard held(contexts.lock);
  fputs(std::exchange(contexts.unprinted, "").c_str(), stderr);
  return sticky_error;
}

}  // namespace simgpu

cudaError_t cudaPeekAtLastError() {
  return simgpu::IsPoisoned() ? simgpu::StickyError() : simgpu::last_error;
}

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  simgpu::last_error = cudaSuccess;
  return error;
}
