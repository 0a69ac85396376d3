#pragma once

// The bytes between two launchers. Each side starts with "RANKRUN" and a version byte. Then come
// frames: a big-endian u32 length, JSON, and, once sealed, an HMAC of it and its place in the
// stream.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "base/units.h"

namespace rankrun {

inline constexpr std::string_view kLauncherMagic = "RANKRUN";
inline constexpr size_t kLongestGreeting = 4 * kKiB;
inline constexpr size_t kLongestFrame = 16 * kMiB;

// Pure: no socket.
class FrameCodec {
 public:
  std::string Encode(std::string_view json);

  void Feed(std::string_view bytes) { input_ += bytes; }
  // Nothing until a whole frame has come. Error::number is EPROTONOSUPPORT for another version, and
  // EACCES for a wrong seal.
  Result<std::optional<Json>> Next();

  // All later frames are sealed with keys made from the token and the two sides' nonces.
  void Seal(const std::string& token, const std::string& nonces, bool as_hub);

 private:
  struct Direction {
    bool began = false;
    std::string key;
    uint64_t frames = 0;

    std::string SealOf(std::string_view json);
  };

  Direction out_;
  Direction in_;
  std::string input_;
};

}  // namespace rankrun
