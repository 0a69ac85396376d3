#include "supervisor/policy/detectors/helper_work.h"

#include <gtest/gtest.h>

#include <climits>
#include <functional>

namespace rankrun {
namespace {

// The last second of three hours at which a helper counts as working; -1 if it never does.
int LastSecondAtWork(const std::function<Bytes(int)>& moved_by, bool is_in_kernel = false) {
  HelperWork work;
  int last = -1;
  for (int second = 0; second < 3 * 3600; ++second) {
    if (!work.Observe({{7, "cp", moved_by(second), is_in_kernel}}, Instant() + 1s * second).empty())
      last = second;
  }
  return last;
}

TEST(HelperWork, ACopyIsWaitedForAndALoggerIsNot) {
  const auto rate = [](Bytes per_second, int seconds) {
    return [=](int second) { return kGiB + per_second * std::min(second, seconds); };
  };
  EXPECT_EQ(LastSecondAtWork(rate(0, 0)), -1);
  EXPECT_EQ(LastSecondAtWork(rate(5 * kKiB, INT_MAX)), -1);
  EXPECT_EQ(LastSecondAtWork(rate(kMiB, 12)), 12 + 25);
  EXPECT_EQ(LastSecondAtWork(rate(2 * kMiB, 7200)), 7200 + 25);
  EXPECT_NEAR(LastSecondAtWork(rate(50 * kKiB, INT_MAX)), 630, 2);
}

TEST(HelperWork, AnImportOrChecksumIsWaitedForAndAMonitorIsNot) {
  const auto is_at_work = [](Bytes read_in_4s) {
    HelperWork work;
    work.Observe({{.pid = 7}}, Instant());
    return !work.Observe({{.pid = 7, .read = read_in_4s}}, Instant() + 4s).empty();
  };
  EXPECT_TRUE(is_at_work(4 * kMiB));
  EXPECT_FALSE(is_at_work(kMiB));
}

TEST(HelperWork, FlushingCountsButNotForEver) {
  EXPECT_EQ(LastSecondAtWork([](int /*second*/) { return kGiB; }, true), 599);
  EXPECT_EQ(LastSecondAtWork([](int /*second*/) { return 0; }, true), -1);
}

}  // namespace
}  // namespace rankrun
