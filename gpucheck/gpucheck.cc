// One rank of the GPU preflight. It verifies its GPU's memory, and then takes part in an NCCL
// all-reduce whose sums it checks. It reads the rank variables of rankrun or torchrun.
//
// Usage: gpucheck [PYTHON [--libraries]], with the Python whose libraries it is to use.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "gpucheck/cuda_libraries.h"
#include "gpucheck/store_client.h"
#include "host/environment.h"
#include "host/net/net.h"

namespace rankrun {
namespace {

constexpr size_t kChunk = 64 * kMiB;
constexpr size_t kMostChunks = 8192;
constexpr size_t kReducedBytes = 128 * kMiB;
constexpr int kTimedReductions = 10;

class GpuCheck {
 public:
  Status Run(const std::string& python, bool only_lists_libraries) {
    Note("is starting CUDA");
    RANKRUN_ASSIGN(const CudaLibraries libraries, LoadCudaLibraries(python, environment_));
    if (only_lists_libraries)
      return WriteAll(STDOUT_FILENO, libraries.cuda_path + " and " + libraries.nccl_path + "\n");
    cuda_ = libraries.cuda;
    nccl_ = libraries.nccl;
    RANKRUN_TRY(OpenDevice());
    Note("is having its memory tested");
    RANKRUN_ASSIGN(const size_t verified, VerifyMemory());
    Note("is waiting for the other ranks in NCCL", true);
    RANKRUN_ASSIGN(const nccl::UniqueId id, AgreeOnId());
    void* communicator = nullptr;
    RANKRUN_TRY(CheckNccl(nccl_.ncclCommInitRank(&communicator, world_size_, id, rank_),
                          "joining the NCCL group"));
    RANKRUN_ASSIGN(const double seconds, ReduceAndVerify(communicator));
    RANKRUN_TRY(CheckNccl(nccl_.ncclCommDestroy(communicator), "leaving the NCCL group"));

    std::string text = fmt::format("gpucheck: rank {} on {}: {} verified {}\n", rank_, HostName(),
                                   name_, FormatSize(static_cast<Bytes>(verified)));
    if (rank_ == 0) {
      // Each byte crosses a link 2(n-1)/n times, so this compares across job sizes.
      const double bus_rate = kReducedBytes / seconds * 2 * (world_size_ - 1) / world_size_;
      text += fmt::format(
          "gpucheck: the all-reduce over {} is correct{}\n", Counted(world_size_, "rank"),
          world_size_ > 1 ? fmt::format("; bus bandwidth {:.1f} GB/s", bus_rate / 1e9) : "");
    }
    return WriteAll(STDOUT_FILENO, text);
  }

  // The launcher shows the last note if this rank fails or does not finish.
  std::string Note(std::string_view text, bool waits_for_peers = false) const {
    std::string note = fmt::format("{} {}", name_, text);
    if (const auto path = LookupNonEmpty(environment_, "TORCHELASTIC_ERROR_FILE")) {
      (void)WriteFileAtomically(
          *path,
          Json(Json::Object{{"message", note}, {"waits_for_peers", waits_for_peers}}).Compact());
    }
    return note;
  }

 private:
  Status CheckCuda(int code, std::string_view what) const {
    if (code == cuda::kSuccess) return kOk;
    if (code != cuda::kInsufficientDriver)
      return Fail("{} failed: {}", what, cuda_.cudaGetErrorString(code));
    int version = 0;
    cuda_.cudaRuntimeGetVersion(&version);
    return Fail("there is no NVIDIA driver, or it is older than {}",
                version == 0 ? "the CUDA runtime"
                             : fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10));
  }

  Status CheckNccl(int code, std::string_view what) const {
    if (code == nccl::kSuccess) return kOk;
    const std::string_view warning = nccl_.ncclGetLastError(nullptr);
    return Error{fmt::format("{} failed: {}{}{}", what, nccl_.ncclGetErrorString(code),
                             warning.empty() ? "" : "; NCCL's last warning was: ", warning),
                 code == nccl::kRemoteError ? EREMOTE : 0};
  }

  int Number(const char* name, int fallback) const {
    return ToNumber<int>(Lookup(environment_, name).value_or("")).value_or(fallback);
  }

  Status OpenDevice() {
    int count = 0;
    RANKRUN_TRY(CheckCuda(cuda_.cudaGetDeviceCount(&count), "looking for GPUs"));
    if (device_ >= count) return Fail("CUDA shows only {}", Counted(count, "GPU"));
    char bus[32] = {};
    if (cuda_.cudaDeviceGetPCIBusId(bus, sizeof bus, device_) == cuda::kSuccess)
      name_ += fmt::format(" ({})", bus);
    return CheckCuda(cuda_.cudaSetDevice(device_), "opening it");
  }

  // Each chunk gets the random pattern at another shift, and all are written before any is read, so
  // two addresses that are one cell show too. The second pass flips every bit.
  Result<size_t> VerifyMemory() const {
    size_t free = 0;
    size_t total = 0;
    RANKRUN_TRY(CheckCuda(cuda_.cudaMemGetInfo(&free, &total), "asking for its memory"));
    int integrated = 0;  // its memory is the machine's, which others need
    cuda_.cudaDeviceGetAttribute(&integrated, cuda::kIsIntegrated, device_);
    const size_t tested = integrated != 0 ? free / 2 : free / 10 * 9;
    const size_t chunks = std::clamp<size_t>(tested / kChunk, 1, kMostChunks);
    constexpr size_t kWords = kChunk / sizeof(uint64_t);
    void* device = nullptr;
    void* pinned = nullptr;
    RANKRUN_TRY(
        CheckCuda(cuda_.cudaMalloc(&device, chunks * kChunk), "allocating its free memory"));
    RANKRUN_TRY(
        CheckCuda(cuda_.cudaMallocHost(&pinned, (2 * kWords + kMostChunks) * sizeof(uint64_t)),
                  "pinning host memory"));
    auto* seen = static_cast<uint64_t*>(pinned);
    uint64_t* pattern = seen + kWords;
    std::generate_n(pattern, kWords + kMostChunks, std::mt19937_64(rank_));
    const auto chunk_at = [&](size_t chunk) { return static_cast<char*>(device) + chunk * kChunk; };
    for (int pass = 0; pass < 2; ++pass) {
      for (size_t chunk = 0; chunk < chunks; ++chunk) {
        RANKRUN_TRY(CheckCuda(
            cuda_.cudaMemcpy(chunk_at(chunk), pattern + chunk, kChunk, cuda::kHostToDevice),
            "writing its memory"));
      }
      for (size_t chunk = 0; chunk < chunks; ++chunk) {
        RANKRUN_TRY(CheckCuda(cuda_.cudaMemcpy(seen, chunk_at(chunk), kChunk, cuda::kDeviceToHost),
                              "reading its memory"));
        if (std::memcmp(seen, pattern + chunk, kChunk) == 0) continue;
        const auto [got, wanted] = std::mismatch(seen, seen + kWords, pattern + chunk);
        return Fail("byte {} of its memory reads {:#x} after {:#x} was written",
                    chunk * kChunk + (got - seen) * sizeof *seen, *got, *wanted);
      }
      std::for_each_n(pattern, kWords + kMostChunks, [](uint64_t& word) { word = ~word; });
    }
    RANKRUN_TRY(CheckCuda(cuda_.cudaFreeHost(pinned), "freeing host memory"));
    RANKRUN_TRY(CheckCuda(cuda_.cudaFree(device), "freeing its memory"));
    return chunks * kChunk;
  }

  Result<nccl::UniqueId> AgreeOnId() const {
    const std::string host = Lookup(environment_, "MASTER_ADDR").value_or("127.0.0.1");
    const int port = Number("MASTER_PORT", 0);
    const bool has_store = Lookup(environment_, "TORCHELASTIC_USE_AGENT_STORE") == "True";
    // Without a store its port is free, and every rank can derive the same id from that.
    if (!has_store && world_size_ > 1)
      setenv("NCCL_COMM_ID", FormatEndpoint(host, port).c_str(), 1);
    nccl::UniqueId id{};
    if (rank_ == 0 || !has_store)
      RANKRUN_TRY(CheckNccl(nccl_.ncclGetUniqueId(&id), "starting NCCL"));
    if (!has_store) return id;
    RANKRUN_ASSIGN(StoreClient store, StoreClient::Connect(host, port));
    if (rank_ == 0) RANKRUN_TRY(store.Set("gpucheck/id", {id.bytes, sizeof id.bytes}));
    RANKRUN_ASSIGN(const std::string bytes, store.AwaitValue("gpucheck/id"));
    bytes.copy(id.bytes, sizeof id.bytes);
    return id;
  }

  // Gives the seconds for one. Integers wrap alike in any order, so the sums are exact.
  Result<double> ReduceAndVerify(void* communicator) const {
    std::vector<uint32_t> values(kReducedBytes / sizeof(uint32_t));
    const auto seed = [](size_t at) { return static_cast<uint32_t>(at * 2654435761U); };
    for (size_t at = 0; at < values.size(); ++at) values[at] = seed(at) + rank_;
    void* input = nullptr;
    void* output = nullptr;
    RANKRUN_TRY(CheckCuda(cuda_.cudaMalloc(&input, kReducedBytes), "allocating"));
    RANKRUN_TRY(CheckCuda(cuda_.cudaMalloc(&output, kReducedBytes), "allocating"));
    RANKRUN_TRY(
        CheckCuda(cuda_.cudaMemcpy(input, values.data(), kReducedBytes, cuda::kHostToDevice),
                  "writing its memory"));
    Instant began;
    for (const int reductions : {1, kTimedReductions}) {  // the first sets up the connections
      began = Clock::now();
      for (int done = 0; done < reductions; ++done) {
        RANKRUN_TRY(CheckNccl(nccl_.ncclAllReduce(input, output, values.size(), nccl::kUint32,
                                                  nccl::kSum, communicator, nullptr),
                              "the all-reduce"));
      }
      RANKRUN_TRY(CheckCuda(cuda_.cudaDeviceSynchronize(), "the all-reduce"));
    }
    const double seconds = ToSeconds(Clock::now() - began) / kTimedReductions;
    RANKRUN_TRY(
        CheckCuda(cuda_.cudaMemcpy(values.data(), output, kReducedBytes, cuda::kDeviceToHost),
                  "reading the sums"));
    const auto sum_of_ranks = static_cast<uint32_t>(int64_t{world_size_} * (world_size_ - 1) / 2);
    for (size_t at = 0; at < values.size(); ++at) {
      const uint32_t wanted = seed(at) * static_cast<uint32_t>(world_size_) + sum_of_ranks;
      if (values[at] != wanted)
        return Fail("sum {} of the all-reduce is {} and should be {}", at, values[at], wanted);
    }
    return seconds;
  }

  cuda::Runtime cuda_{};
  nccl::Library nccl_{};
  Environment environment_ = CurrentEnvironment();
  int rank_ = Number("RANK", 0);
  int world_size_ = Number("WORLD_SIZE", 1);
  int device_ = Number("LOCAL_RANK", 0);
  std::string name_ = fmt::format("GPU {}", device_);
};

}  // namespace
}  // namespace rankrun

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  rankrun::GpuCheck check;
  const rankrun::Status passed = check.Run(argc > 1 ? argv[1] : "python3", argc > 2);
  if (passed) return 0;
  const std::string note =
      check.Note("did not pass: " + passed.error().message, passed.error().number == EREMOTE);
  (void)rankrun::WriteAll(STDERR_FILENO, "gpucheck: " + note + "\n");
  _exit(1);  // NCCL's own exit handlers can wait for peers
}
