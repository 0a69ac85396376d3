#include "rendezvous/builtin/frames.h"

#include "base/sha256.h"
#include "rendezvous/transport.h"

namespace rankrun {
namespace {

constexpr size_t kLengthSize = 4;
constexpr size_t kSealSize = 32;

}  // namespace

std::string FrameCodec::Direction::SealOf(std::string_view json) {
  return key.empty() ? "" : HmacSha256(key, fmt::format("{} {}", frames++, json));
}

void FrameCodec::Seal(const std::string& token, const std::string& nonces, bool as_hub) {
  (as_hub ? out_ : in_).key = HmacSha256(token, "hub " + nonces);
  (as_hub ? in_ : out_).key = HmacSha256(token, "node " + nonces);
}

std::string FrameCodec::Encode(std::string_view json) {
  std::string bytes;
  if (!std::exchange(out_.began, true)) bytes.append(kLauncherMagic) += char{kProtocolVersion};
  for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(json.size() >> shift);
  return bytes.append(json) + out_.SealOf(json);
}

Result<std::optional<Json>> FrameCodec::Next() {
  const std::optional<Json> not_yet;
  if (!in_.began) {
    if (!kLauncherMagic.starts_with(input_.substr(0, kLauncherMagic.size()))) {
      return Fail("something other than rankrun answers there");
    }
    if (input_.size() <= kLauncherMagic.size()) return not_yet;
    if (const int version = static_cast<uint8_t>(input_[kLauncherMagic.size()]);
        version != kProtocolVersion) {
      return Error{fmt::format("its rankrun speaks protocol {} and this one {}; install the same "
                               "release on every node",
                               version, kProtocolVersion),
                   EPROTONOSUPPORT};
    }
    input_.erase(0, kLauncherMagic.size() + 1);
    in_.began = true;
  }
  if (input_.size() < kLengthSize) return not_yet;
  size_t length = 0;
  for (size_t at = 0; at < kLengthSize; ++at)
    length = length << 8 | static_cast<uint8_t>(input_[at]);
  // The first sealed frame is the proof, so only later ones may be long.
  if (const size_t limit = in_.frames > 0 ? kLongestFrame : kLongestGreeting; length > limit) {
    return Fail("it sent a message over the limit of {}", FormatSize(static_cast<Bytes>(limit)));
  }
  const size_t seal_size = in_.key.empty() ? 0 : kSealSize;
  if (input_.size() < kLengthSize + length + seal_size) return not_yet;

  const std::string_view frame = std::string_view(input_).substr(kLengthSize, length + seal_size);
  if (!SameSecret(frame.substr(length), in_.SealOf(frame.substr(0, length)))) {
    return Error{"the two sides differ in RANKRUN_TOKEN; set the same one on every node", EACCES};
  }
  RANKRUN_ASSIGN(Json message, Json::Parse(frame.substr(0, length)));
  input_.erase(0, kLengthSize + frame.size());
  return std::optional(std::move(message));
}

}  // namespace rankrun
