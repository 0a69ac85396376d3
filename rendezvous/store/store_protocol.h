#pragma once

// The wire format of PyTorch's TCPStore: an opcode byte, then fields in host byte order.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/units.h"

namespace rankrun {

// The first three limits are PyTorch's own.
inline constexpr size_t kMaxStoreKey = 8 * kKiB;
inline constexpr size_t kMaxStoreValue = 8 * kMiB;
inline constexpr size_t kMaxKeysPerRequest = 131072;
inline constexpr size_t kMaxStoreMessage = 128 * kMiB;

inline constexpr std::string_view kStoreHandshake("\x00\xce\xf7\x85\x3c", 5);

// Numbered as torch 2.2 and later do.
enum class StoreOp : uint8_t {
  kValidate,
  kSet,
  kCompareSet,
  kGet,
  kAdd,
  kCheck,
  kWait,
  kNumKeys,
  kDelete,
  kAppend,
  kMultiGet,
  kMultiSet,
  kCancelWait,
  kPing,
  kQueuePush,
  kQueuePop,
  kQueueLength,
  kListKeys,
  kBarrier,
};

enum class StoreDialect {
  kUnknown,
  kCurrent,  // 2.2 and later: starts with a handshake
  kOld,      // 2.1 or older; they differ only in opcodes 7 and 8
  kTorch21,
  kTorch20,  // and older
};

// The views point into the parsed bytes.
struct StoreRequest {
  StoreOp op = StoreOp::kValidate;
  std::vector<std::string_view> keys;
  std::vector<std::string_view> values;
  int64_t number = 0;
};

struct ParsedRequest {
  std::optional<StoreRequest> request;
  // With a request, the bytes it took; without, how many are needed before trying again.
  size_t length = 0;
  std::string error;
  // The bytes are a whole DELETE of torch 2.0, or the start of an APPEND of 2.1. Only silence
  // tells: after some, parse again as kTorch20.
  bool ambiguous = false;
};

// How much of an unfinished list of keys has been seen, so that each byte is looked at only twice.
struct ListProgress {
  uint64_t entries = 0;
  size_t offset = 0;
};

// Parses the first request in `bytes`, and narrows `dialect` by what it sees.
ParsedRequest ParseStoreRequest(std::string_view bytes, StoreDialect& dialect,
                                ListProgress* progress = nullptr);

template <typename Number>
void PutNumber(std::string& out, Number number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

inline void PutBytes(std::string& out, std::string_view bytes) {
  PutNumber<uint64_t>(out, bytes.size());
  out += bytes;
}

}  // namespace rankrun
