#include "host/memory/process_memory.h"

#include <gmock/gmock.h>

#include "base/result.h"

namespace rankrun {
namespace {

TEST(Smaps, OnlyAnonymousAndNamelessPagesCount) {
  const auto entry = [](const char* head, int rss, int pss, int anonymous) {
    return fmt::format(
        "0-1 {}\nRss: {} kB\nPss: {} kB\nPss_Dirty: 1 kB\nAnonymous: {} kB\nVmFlags: rd\n", head,
        rss, pss, anonymous);
  };
  const ProportionalMemory memory =
      ParseSmaps(entry("rw-p 0 00:00 0 [heap]", 100, 50, 100) +
                 entry("rw-p 0 fd:00 7 /data/set", 400, 400, 100) +
                 entry("rw-s 0 00:1a 8 /dev/shm/staged", 900, 900, 0) +
                 entry("rw-s 0 00:1a 9 /dev/shm/torch_1 (deleted)", 60, 30, 0));
  EXPECT_EQ(memory.anonymous, 150 * kKiB);
  ASSERT_EQ(memory.nameless.size(), 1U);
  EXPECT_EQ(memory.nameless.begin()->second.share, 30 * kKiB);
}

TEST(Smaps, ASharedAnonymousMapIsPinnedIfForksLackItOrAGpuIsMapped) {
  const auto is_pinned = [](const char* path, const char* flags, const char* beside) {
    const std::string text = fmt::format(
        "0-1 rw-s 0 00:01 9 {} (deleted)\nRss: 4 kB\nVmFlags: {}\n0-1 rw-s 0 00:06 5 {}\nVmFlags: "
        "rd\n",
        path, flags, beside);
    return ParseSmaps(text).nameless.begin()->second.is_pinned;
  };
  EXPECT_TRUE(is_pinned("/dev/zero", "rd sh dc", "/data"));
  EXPECT_TRUE(is_pinned("/dev/zero", "rd sh", "/dev/nvidiactl"));
  EXPECT_FALSE(is_pinned("/dev/zero", "rd sh", "/data"));
  EXPECT_FALSE(is_pinned("/dev/shm/torch_1", "rd sh", "/dev/nvidiactl"));
}

TEST(Smaps, WithoutTheRollupCopiesThatAForkSharesAreDividedAndFreedPagesKnown) {
  const ProportionalMemory memory = ParseSmaps(
      "0-1 rw-p 0 fd:00 7 /data\nRss: 275 kB\nPss: 195 kB\nAnonymous: 100 kB\nVmFlags: rd\n"
      "0-1 rw-p 0 00:00 0\nRss: 80 kB\nPss: 40 kB\nAnonymous: 80 kB\nLazyFree: 20 kB\nVmFlags: "
      "rd\n",
      5);
  EXPECT_EQ(memory.anonymous, (20 + 40) * kKiB);
  EXPECT_EQ(memory.lazily_freed, 10 * kKiB);
}

}  // namespace
}  // namespace rankrun
