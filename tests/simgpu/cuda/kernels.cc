#include "tests/simgpu/cuda/kernels.h"

#include <cuda.h>

#include <cstring>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "tests/simgpu/cuda/integer_kernels.h"

namespace simgpu {
namespace {

using namespace std::chrono_literals;

struct Fault {
  cudaError_t error = cudaSuccess;
  std::string printed;
};

struct Planted {
  std::mutex lock;
  std::optional<Fault> in_next_kernel;
};

std::atomic<int64_t> kernel_microseconds = 200;
thread_local cudaStream_t configured_stream = nullptr;

int XidOf(cudaError_t error) {
  const std::map<cudaError_t, int> xids = {{cudaErrorIllegalInstruction, 13},
                                           {cudaErrorMisalignedAddress, 13},
                                           {cudaErrorIllegalAddress, 31},
                                           {cudaErrorECCUncorrectable, 48},
                                           {cudaErrorNvlinkUncorrectable, 74}};
  return xids.contains(error) ? xids.at(error) : 43;
}

void Meet(const Fault& fault, int xid) {
  RaiseXid({CurrentGpu(), xid});
  Poison(fault.error, fault.printed);
}

// A test may change the facts at any time, and reading them for each kernel would be too slow.
const Gpu& RecentGpu() {
  thread_local Gpu gpu;
  thread_local Clock::time_point read_at;
  if (Clock::now() - read_at > 100ms) {
    gpu = ReadNode().gpus[CurrentGpu()];
    read_at = Clock::now();
  }
  return gpu;
}

void RunKernel() {
  const Gpu& gpu = RecentGpu();
  if (gpu.error_of_kernels != 0)
    return Meet({static_cast<cudaError_t>(gpu.error_of_kernels)}, gpu.xid_of_kernels);
  // Short sleeps are too inexact to take one by one.
  thread_local Clock::duration owed{};
  owed += 1us * kernel_microseconds.load() * 100 / gpu.clock_percent;
  if (owed < 1ms) return;
  const Clock::time_point began = Clock::now();
  std::this_thread::sleep_for(owed);
  owed = std::max<Clock::duration>(owed - (Clock::now() - began), -1ms);
}

cudaError_t Launch(cudaStream_t stream, Work kernel) {
  static const char* const kBlocking = getenv("CUDA_LAUNCH_BLOCKING");
  SIMGPU_TRY(Enqueue(stream, std::move(kernel)));
  const bool blocks = kBlocking != nullptr && std::strcmp(kBlocking, "1") == 0;
  return blocks && CaptureOf(stream) == nullptr ? cudaStreamSynchronize(stream) : cudaSuccess;
}

}  // namespace

cudaError_t LaunchKernel(cudaStream_t stream, Work body) {
  std::unique_lock held(Lasting<Planted>().lock);
  const std::optional<Fault> fault = std::exchange(Lasting<Planted>().in_next_kernel, {});
  held.unlock();
  return Launch(stream, [fault, body = std::move(body)] {
    fault ? Meet(*fault, XidOf(fault->error)) : RunKernel();
    if (body) body();
  });
}

}  // namespace simgpu

using namespace simgpu;

extern "C" {

// A job plants its own faults with these three. README.md describes them.
void simgpu_kernel_us(int microseconds) { kernel_microseconds = microseconds; }

void simgpu_stall(int milliseconds) {
  Launch(nullptr, [=] { std::this_thread::sleep_for(1ms * milliseconds); });
}

void simgpu_fault(cudaError_t error, const char* printed) {
  const std::lock_guard held(Lasting<Planted>().lock);
  Lasting<Planted>().in_next_kernel = {error, printed};
}

// What nvcc makes of <<<...>>>.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  return LaunchKernel(stream, IntegerWork(kernel, arguments));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return LaunchKernel(config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  // Field by field, because CUDA 11's record is shorter.
  std::memset(attributes, 0, offsetof(cudaFuncAttributes, preferredShmemCarveout));
  attributes->ptxVersion = attributes->binaryVersion = 80;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int,
                                                                   size_t, unsigned) {
  *count = 2;
  return cudaSuccess;
}

// Kernels that are compiled while the job runs go through the driver.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = reinterpret_cast<CUmodule>(&Lasting<Planted>());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return static_cast<CUresult>(LaunchKernel(stream));
}
