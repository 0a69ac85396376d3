#include "supervisor/policy/detectors/stuck_exit.h"

#include <gmock/gmock.h>

#include "tests/support/samples.h"

namespace rankrun {
namespace {

TEST(StuckExit, EndsAfterTheGraceUnlessItWorksAndMuchLaterIfItOnlyComputes) {
  const struct {
    Duration cpu;
    Bytes transferred;
    std::optional<int> ends_at;
  } kCases[] = {{0s, 0, 30}, {1s, 0, 300}, {0s, kMiB, std::nullopt}};
  for (const auto& [cpu, transferred, wanted] : kCases) {
    StuckExit detector{kStart, 30s};
    ActivityTracker activity(kStart);
    std::optional<int> ends_at;
    int notices = 0;
    for (int second = 1; second < 3600 && !ends_at; ++second) {
      activity.Add({.memory = {kStart + second * 1s},
                    .cpu = cpu * second,
                    .transferred = transferred * second});
      const StuckExit::Verdict verdict = detector.Judge(activity, kStart + second * 1s);
      notices += verdict == StuckExit::Verdict::kSay ? 1 : 0;
      if (verdict == StuckExit::Verdict::kEnd) ends_at = second;
    }
    EXPECT_EQ(ends_at, wanted);
    EXPECT_EQ(notices, 1);
  }
}

}  // namespace
}  // namespace rankrun
