// In every collective each rank sends to each other, so none ends before all have begun it.

#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/simgpu/cuda/kernels.h"
#include "tests/simgpu/cuda/memory.h"
#include "tests/simgpu/nccl/exchange.h"

namespace simgpu {
namespace {

enum Call : size_t {
  kTransfer,
  kAllReduce,
  kReduce,
  kReduceScatter,
  kAllGather,
  kBroadcast,
  kAllToAll
};

struct Grouped {
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  Exchange exchange;
  size_t scratch_used = 0;
};

thread_local int group_depth = 0;
thread_local std::vector<Grouped> group;

size_t BytesOf(size_t count, ncclDataType_t type) {
  constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  static_assert(std::size(kSizes) == ncclNumTypes);
  return count * kSizes[type];
}

const char* Part(const void* buffer, int peer, size_t bytes) {
  return static_cast<const char*>(buffer) + peer * bytes;
}

template <typename T>
void ReduceAs(char* into, const char* parts, size_t bytes, int count, ncclRedOp_t operation) {
  const size_t length = bytes / sizeof(T);
  const T* values = reinterpret_cast<const T*>(parts);
  for (size_t at = 0; at < length; ++at) {
    T result = values[at];
    for (int part = 1; part < count; ++part) {
      const T value = values[part * length + at];
      result = operation == ncclMax    ? std::max(result, value)
               : operation == ncclMin  ? std::min(result, value)
               : operation == ncclProd ? static_cast<T>(result * value)
                                       : static_cast<T>(result + value);
    }
    reinterpret_cast<T*>(into)[at] = operation == ncclAvg ? static_cast<T>(result / count) : result;
  }
}

// Floats of 16 bits and fewer keep rank 0's values.
void KeepFirst(char* into, const char* parts, size_t bytes, int /*count*/, ncclRedOp_t /*op*/) {
  std::memcpy(into, parts, bytes);
}

auto ReducerOf(ncclDataType_t type) {
  const std::map<ncclDataType_t, decltype(&KeepFirst)> reducers = {
      {ncclInt8, ReduceAs<int8_t>},   {ncclUint8, ReduceAs<uint8_t>},
      {ncclInt32, ReduceAs<int32_t>}, {ncclUint32, ReduceAs<uint32_t>},
      {ncclInt64, ReduceAs<int64_t>}, {ncclUint64, ReduceAs<uint64_t>},
      {ncclFloat32, ReduceAs<float>}, {ncclFloat64, ReduceAs<double>}};
  return reducers.contains(type) ? reducers.at(type) : KeepFirst;
}

// A communicator runs its operations in the order of the calls, whatever their streams.
cudaError_t Submit(Grouped& grouped) {
  ncclComm& communicator = *grouped.communicator;
  SIMGPU_TRY(MakeStreamAwait(grouped.stream, communicator.last));
  SIMGPU_TRY(LaunchKernel(grouped.stream, [&communicator, exchange = std::move(grouped.exchange)] {
    RunExchange(communicator, exchange);
  }));
  return RecordMark(grouped.stream, communicator.last);
}

ncclResult_t AddToGroup(ncclComm_t communicator, cudaStream_t stream,
                        const std::function<void(Grouped&)>& add) {
  ncclGroupStart();
  auto grouped = std::find_if(group.begin(), group.end(),
                              [&](const Grouped& one) { return one.communicator == communicator; });
  add(grouped != group.end() ? *grouped : group.emplace_back(Grouped{communicator, stream}));
  return ncclGroupEnd();
}

// `sent` and `received` give the bytes for each peer.
using Span = std::pair<const void*, size_t>;
using SpanOfPeer = std::function<Span(int peer)>;

void AddMessages(Grouped& grouped, Call call, const SpanOfPeer& sent, const SpanOfPeer& received) {
  for (int peer = 0; peer < std::ssize(grouped.communicator->links); ++peer) {
    grouped.exchange.sends.push_back({peer, {call, sent(peer).second}, sent(peer).first});
    grouped.exchange.receives.push_back(
        {peer, {call, received(peer).second}, received(peer).first});
  }
}

ncclResult_t Copying(Call call, const SpanOfPeer& sent, const SpanOfPeer& received,
                     ncclComm_t communicator, cudaStream_t stream) {
  return AddToGroup(communicator, stream,
                    [&](Grouped& grouped) { AddMessages(grouped, call, sent, received); });
}

ncclResult_t Reducing(Call call, const SpanOfPeer& sent, Span result, ncclDataType_t type,
                      ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  return AddToGroup(communicator, stream, [&](Grouped& grouped) {
    const int count = static_cast<int>(communicator->links.size());
    const size_t bytes = result.second;
    const char* parts = communicator->scratch + grouped.scratch_used;
    grouped.scratch_used += (count * bytes / sizeof(double) + 1) * sizeof(double);
    AddMessages(grouped, call, sent,
                [&](int peer) { return Span(Part(parts, peer, bytes), bytes); });
    grouped.exchange.reductions.emplace_back(
        [=] { ReducerOf(type)(Contents(result.first), Contents(parts), bytes, count, operation); });
  });
}

}  // namespace
}  // namespace simgpu

using namespace simgpu;

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth > 0) return ncclSuccess;
  for (Grouped& grouped : std::exchange(group, {})) {
    const int device = std::exchange(CurrentDevice(), grouped.communicator->device);
    const ncclResult_t result = CheckCuda(Submit(grouped));
    CurrentDevice() = device;
    SIMGPU_TRY_NCCL(result);
  }
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = BytesOf(count, type);
  const auto sent = [&](int /*peer*/) { return Span(from, bytes); };
  return Reducing(kAllReduce, sent, {to, bytes}, type, operation, communicator, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t operation, int root, ncclComm_t communicator,
                        cudaStream_t stream) {
  const size_t bytes = BytesOf(count, type);
  const auto sent = [&](int peer) { return Span(from, peer == root ? bytes : 0); };
  return Reducing(kReduce, sent, {to, communicator->rank == root ? bytes : 0}, type, operation,
                  communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t communicator,
                               cudaStream_t stream) {
  const size_t bytes = BytesOf(count, type);
  const auto sent = [&](int peer) { return Span(Part(from, peer, bytes), bytes); };
  return Reducing(kReduceScatter, sent, {to, bytes}, type, operation, communicator, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = BytesOf(count, type);
  const auto sent = [&](int /*peer*/) { return Span(from, bytes); };
  const auto received = [&](int peer) { return Span(Part(to, peer, bytes), bytes); };
  return Copying(kAllGather, sent, received, communicator, stream);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = BytesOf(count, type);
  const auto sent = [&](int peer) { return Span(Part(from, peer, bytes), bytes); };
  const auto received = [&](int peer) { return Span(Part(to, peer, bytes), bytes); };
  return Copying(kAllToAll, sent, received, communicator, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  const size_t bytes = BytesOf(count, type);
  const auto sent = [&](int /*peer*/) {
    return Span(from, communicator->rank == root ? bytes : 0);
  };
  const auto received = [&](int peer) { return Span(to, peer == root ? bytes : 0); };
  return Copying(kBroadcast, sent, received, communicator, stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root,
                       ncclComm_t communicator, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, communicator, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return AddToGroup(communicator, stream, [&](Grouped& grouped) {
    grouped.exchange.sends.push_back({peer, {kTransfer, BytesOf(count, type)}, from});
  });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return AddToGroup(communicator, stream, [&](Grouped& grouped) {
    grouped.exchange.receives.push_back({peer, {kTransfer, BytesOf(count, type)}, to});
  });
}
