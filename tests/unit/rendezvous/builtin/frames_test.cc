#include "rendezvous/builtin/frames.h"

#include <gmock/gmock.h>

#include "base/sha256.h"
#include "base/text.h"

namespace rankrun {
namespace {

using testing::HasSubstr;

// The expected values are from Python's hashlib and hmac.
TEST(Frames, SealsAreHmacSha256) {
  EXPECT_EQ(ToHex(Sha256("")), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(ToHex(Sha256(std::string(56, 'a'))),
            "b35439a4ac6f0948b6d6f9e3c6af0f5f590ce20f1bde7090ef7970686ec6738a");
  EXPECT_EQ(ToHex(HmacSha256(std::string(100, 'k'), std::string(1000, 'm'))),
            "6f9a8e13def757dd3ec42066e0030ab9a39a34057fa4e1ff1ee8ce97d46e53d4");
}

TEST(Frames, AFrameCannotBeReplayedOrForged) {
  FrameCodec node;
  FrameCodec hub;
  FrameCodec other_hub;
  node.Seal("secret", "nonces", false);
  hub.Seal("secret", "nonces", true);
  other_hub.Seal("other", "nonces", true);
  const std::string first = node.Encode("1");
  const std::string second = node.Encode("2");
  hub.Feed(first + second + second);
  other_hub.Feed(first);
  EXPECT_EQ((*hub.Next())->integer(), 1);
  EXPECT_EQ((*hub.Next())->integer(), 2);
  EXPECT_EQ(hub.Next().error().number, EACCES);
  EXPECT_THAT(other_hub.Next().error().message, HasSubstr("RANKRUN_TOKEN"));
}

}  // namespace
}  // namespace rankrun
