#include "rendezvous/store/store_protocol.h"

#include <cstring>

namespace rankrun {
namespace {

// Reads fields until one is missing or too large; all later reads then give nothing.
class FieldReader {
 public:
  explicit FieldReader(std::string_view bytes) : bytes_(bytes) {}

  template <typename Number>
  Number Take() {
    Number number{};
    const std::string_view field = TakeRaw(sizeof number);
    if (ok()) std::memcpy(&number, field.data(), sizeof number);
    return number;
  }

  uint64_t TakeSize(size_t limit, std::string_view what) {
    const auto size = Take<uint64_t>();
    if (size <= limit) return size;
    error_ = fmt::format("{} of {} is over the limit of {}", what, size, limit);
    return 0;
  }

  std::string_view TakeKey() { return TakeRaw(TakeSize(kMaxStoreKey, "a key length")); }
  std::string_view TakeValue() { return TakeRaw(TakeSize(kMaxStoreValue, "a value length")); }

  void SkipTo(size_t offset) { wanted_ = offset; }
  bool ok() const { return error_.empty() && wanted_ <= bytes_.size(); }
  size_t wanted() const { return wanted_; }
  const std::string& error() const { return error_; }

 private:
  std::string_view TakeRaw(size_t length) {
    if (!ok()) return {};
    const size_t start = wanted_;
    wanted_ += length;
    if (wanted_ > kMaxStoreMessage) {
      error_ = fmt::format("a request is over the limit of {}", FormatSize(kMaxStoreMessage));
    }
    return ok() ? bytes_.substr(start, length) : std::string_view();
  }

  std::string_view bytes_;
  size_t wanted_ = 0;
  std::string error_;
};

std::optional<StoreOp> OpFor(uint8_t opcode, StoreDialect dialect) {
  if (dialect == StoreDialect::kTorch20 && opcode >= 7) {
    return opcode == 8 ? std::optional(StoreOp::kDelete) : std::nullopt;
  }
  const bool current = dialect == StoreDialect::kCurrent;
  const int number = current ? opcode : opcode + 1;
  if (number > static_cast<int>(current ? StoreOp::kBarrier : StoreOp::kCancelWait)) return {};
  return static_cast<StoreOp>(number);
}

void ReadFields(FieldReader& reader, StoreRequest& request, ListProgress& progress) {
  const auto take_entry = [&](int values) {
    request.keys.push_back(reader.TakeKey());
    for (int i = 0; i < values; ++i) request.values.push_back(reader.TakeValue());
  };
  const auto take_list = [&](int values) {
    const uint64_t count = reader.TakeSize(kMaxKeysPerRequest, "a key count");
    if (progress.entries > 0) reader.SkipTo(progress.offset);
    while (progress.entries < count && reader.ok()) {
      take_entry(values);
      if (reader.ok()) progress = {progress.entries + 1, reader.wanted()};
    }
  };
  switch (request.op) {
    case StoreOp::kValidate:
    case StoreOp::kPing:
      request.number = reader.Take<uint32_t>();
      break;
    case StoreOp::kGet:
    case StoreOp::kDelete:
    case StoreOp::kQueuePop:
    case StoreOp::kQueueLength:
      take_entry(0);
      break;
    case StoreOp::kSet:
    case StoreOp::kAppend:
    case StoreOp::kQueuePush:
      take_entry(1);
      break;
    case StoreOp::kCompareSet:
      take_entry(2);
      break;
    case StoreOp::kAdd:
    case StoreOp::kBarrier:
      take_entry(0);
      request.number = reader.Take<int64_t>();
      break;
    case StoreOp::kCheck:
    case StoreOp::kWait:
    case StoreOp::kMultiGet:
      take_list(0);
      break;
    case StoreOp::kMultiSet:
      take_list(1);
      break;
    case StoreOp::kNumKeys:
    case StoreOp::kCancelWait:
    case StoreOp::kListKeys:
      break;
  }
}

}  // namespace

ParsedRequest ParseStoreRequest(std::string_view bytes, StoreDialect& dialect,
                                ListProgress* progress) {
  if (bytes.empty()) return {.length = 1};
  if (dialect == StoreDialect::kUnknown) {
    // Opcode 0 is also an old SET, but the magic number is far too large for a key's length.
    if (bytes[0] == 0 && bytes.size() < kStoreHandshake.size())
      return {.length = kStoreHandshake.size()};
    if (bytes[0] == 0 && !bytes.starts_with(kStoreHandshake) && (bytes[3] != 0 || bytes[4] != 0)) {
      return {.error = "the handshake is wrong"};
    }
    dialect = bytes.starts_with(kStoreHandshake) ? StoreDialect::kCurrent : StoreDialect::kOld;
  }
  FieldReader reader(bytes);
  const auto opcode = reader.Take<uint8_t>();
  const std::optional<StoreOp> op = OpFor(opcode, dialect);
  if (!op) return {.error = fmt::format("opcode {} is unknown", opcode)};

  StoreRequest request{.op = *op};
  ListProgress seen = progress != nullptr ? *progress : ListProgress();
  const bool resumes = seen.entries > 0;
  ReadFields(reader, request, seen);
  if (progress != nullptr) *progress = reader.ok() ? ListProgress() : seen;
  if (reader.ok() && resumes) return ParseStoreRequest(bytes, dialect);
  if (!reader.ok()) {
    const bool ends_after_key = dialect == StoreDialect::kOld && *op == StoreOp::kAppend &&
                                bytes.size() == 1 + sizeof(uint64_t) + request.keys[0].size();
    return {.length = ends_after_key ? bytes.size() + 1 : reader.wanted(),
            .error = reader.error(),
            .ambiguous = ends_after_key};
  }
  if (dialect == StoreDialect::kOld && *op >= StoreOp::kDelete) dialect = StoreDialect::kTorch21;
  return {.request = std::move(request), .length = reader.wanted()};
}

}  // namespace rankrun
