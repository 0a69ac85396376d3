#include "tests/simgpu/cuda/memory.h"

#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <optional>

#include "tests/simgpu/cuda/graphs.h"

namespace simgpu {
namespace {

constexpr size_t kAddressSpace = size_t{8} << 40;
constexpr size_t kPage = 2 * kMiB;  // what the driver rounds an allocation up to

struct Block {
  size_t bytes = 0;
  std::optional<int> device;  // or else it is pinned
};

struct Memory {
  Memory() {
    if (ftruncate(file, kAddressSpace) != 0) {
      perror("simgpu: $SIMGPU must name a writable folder");
      abort();
    }
    madvise(contents, kAddressSpace, MADV_DONTFORK);
  }

  bool IsOnDevice(const void* address) const {
    return address >= addresses && address < addresses + kAddressSpace;
  }

  int file = open(NodeFolder().c_str(), O_RDWR | O_TMPFILE | O_CLOEXEC, 0600);
  char* addresses = static_cast<char*>(
      mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  char* contents =
      static_cast<char*>(mmap(nullptr, kAddressSpace, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  std::atomic<size_t> reserved = 0;
  std::mutex lock;
  std::map<const char*, Block> blocks;
};

size_t InWholePages(size_t bytes) { return (bytes + kPage - 1) / kPage * kPage; }

void AddBlock(const void* address, Block block) {
  const std::lock_guard held(Lasting<Memory>().lock);
  Lasting<Memory>().blocks[static_cast<const char*>(address)] = block;
}

std::optional<Block> RemoveBlock(const void* address) {
  const std::lock_guard held(Lasting<Memory>().lock);
  const auto entry = Lasting<Memory>().blocks.extract(static_cast<const char*>(address));
  return entry ? std::optional(entry.mapped()) : std::nullopt;
}

std::optional<Block> BlockAround(const void* address) {
  auto& memory = Lasting<Memory>();
  const std::lock_guard held(memory.lock);
  const auto next = memory.blocks.upper_bound(static_cast<const char*>(address));
  if (next == memory.blocks.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(next);
  return address < start + block.bytes ? std::optional(block) : std::nullopt;
}

// Kernels write nothing, so most of a GPU is zeros. Those are not stored.
void Fill(void* address, int byte, size_t bytes) {
  const auto& memory = Lasting<Memory>();
  if (byte != 0 || bytes < kPage || !memory.IsOnDevice(address)) {
    std::memset(Contents(address), byte, bytes);
    return;
  }
  fallocate(memory.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<char*>(address) - memory.addresses, static_cast<off_t>(bytes));
}

bool WasNeverWritten(const void* address, size_t bytes) {
  const auto& memory = Lasting<Memory>();
  if (!memory.IsOnDevice(address)) return false;
  const off_t offset = static_cast<const char*>(address) - memory.addresses;
  const off_t data = lseek(memory.file, offset, SEEK_DATA);
  return data < 0 || data >= offset + static_cast<off_t>(bytes);
}

void Move(void* to, const void* from, size_t bytes) {
  if (bytes >= kPage && WasNeverWritten(from, bytes)) return Fill(to, 0, bytes);
  std::memmove(Contents(to), Contents(from), bytes);
  if (bytes >= kPage && !Lasting<Memory>().IsOnDevice(to) &&
      ReadNode().gpus[CurrentGpu()].flips_bits)
    Contents(to)[kMiB] ^= 1;
}

cudaError_t Allocate(void** address, size_t bytes) {
  SIMGPU_TRY(UseContext());
  if (bytes > kAddressSpace) return Fail(cudaErrorMemoryAllocation);
  bytes = InWholePages(bytes);
  SIMGPU_TRY(Charge(CurrentGpu(), static_cast<int64_t>(bytes)));
  *address = ReserveAddresses(bytes);
  AddBlock(*address, {bytes, CurrentDevice()});
  return cudaSuccess;
}

cudaError_t Release(void* address) {
  const std::optional<Block> block = RemoveBlock(address);
  if (!block) return address == nullptr ? cudaSuccess : Fail(cudaErrorInvalidValue);
  if (!block->device) {
    munmap(address, block->bytes);
    return cudaSuccess;
  }
  Fill(address, 0, block->bytes);
  return Charge(VisibleGpus()[*block->device], -static_cast<int64_t>(block->bytes));
}

}  // namespace

char* Contents(const void* address) {
  const auto& memory = Lasting<Memory>();
  char* bytes = static_cast<char*>(const_cast<void*>(address));
  return memory.IsOnDevice(address) ? memory.contents + (bytes - memory.addresses) : bytes;
}

char* ReserveAddresses(size_t bytes) {
  auto& memory = Lasting<Memory>();
  return memory.addresses + memory.reserved.fetch_add(InWholePages(bytes));
}

}  // namespace simgpu

using namespace simgpu;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  SIMGPU_TRY(UseContext());
  const Node node = ReadNode();
  *total = node.gpus[CurrentGpu()].total;
  *free = *total - std::min<size_t>(node.UsedOn(CurrentGpu()), *total);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  SIMGPU_TRY(RefuseDuringCapture());
  return Allocate(address, bytes);
}

cudaError_t cudaFree(void* address) {
  SIMGPU_TRY(address != nullptr ? cudaDeviceSynchronize() : UseContext());
  return Release(address);
}

// The driver's pinned memory shows in /proc as a shared mapping of /dev/zero, which no child gets.
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  SIMGPU_TRY(UseContext());
  SIMGPU_TRY(RefuseDuringCapture());
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE,
                  -1, 0);
  if (*address == MAP_FAILED) return Fail(cudaErrorMemoryAllocation);
  madvise(*address, bytes, MADV_DONTFORK);
  AddBlock(*address, {bytes});
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return cudaHostAlloc(address, bytes, 0);
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned /*flags*/) {
  SIMGPU_TRY(UseContext());
  AddBlock(address, {bytes});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  return RemoveBlock(address) ? cudaSuccess : Fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  SIMGPU_TRY(StartCuda());
  const std::optional<Block> block = BlockAround(address);
  *attributes = {!block          ? cudaMemoryTypeUnregistered
                 : block->device ? cudaMemoryTypeDevice
                                 : cudaMemoryTypeHost,
                 block ? block->device.value_or(CurrentDevice()) : cudaInvalidDeviceId,
                 const_cast<void*>(address), const_cast<void*>(address)};
  return cudaSuccess;
}

// As the runtime documents it, pageable memory is staged before the call returns, and a copy to it
// is waited for.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (!BlockAround(from) && bytes < kPage) {
    return Enqueue(stream, [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      staged.copy(Contents(to), staged.size());
    });
  }
  SIMGPU_TRY(Enqueue(stream, [=] { Move(to, from, bytes); }));
  return BlockAround(from) && BlockAround(to) ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  SIMGPU_TRY(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* address, int byte, size_t bytes, cudaStream_t stream) {
  return Enqueue(stream, [=] { Fill(address, byte, bytes); });
}

// For backend:cudaMallocAsync. The pool keeps nothing, and has no statistics.
cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t /*stream*/) {
  return Allocate(address, bytes);
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return Enqueue(stream, [=] { Release(address); });
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int /*device*/) {
  *pool = nullptr;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*attribute*/,
                                    void* /*value*/) {
  return cudaSuccess;
}

// For expandable_segments, which reserves addresses and then backs them page by page.
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  char* reserved = ReserveAddresses(bytes);
  AddBlock(reserved, {bytes, CurrentDevice()});
  *address = reinterpret_cast<CUdeviceptr>(reserved);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* /*properties*/, unsigned long long /*flags*/) {
  const cudaError_t before = cudaGetLastError();
  const cudaError_t error = Allocate(reinterpret_cast<void**>(handle), bytes);
  cudaGetLastError();  // the driver's errors are not the runtime's
  Fail(before);
  return static_cast<CUresult>(error);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return static_cast<CUresult>(Release(std::bit_cast<void*>(handle)));
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemAddressFree(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
