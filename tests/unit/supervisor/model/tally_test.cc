#include "supervisor/model/tally.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

// A rank that never waits, and enters no collective in seconds 21 to 24.
TallyLog WithPause(Duration loading) {
  TallyLog log;
  int64_t entered = 0;
  for (int second = 1; second <= 30; ++second) {
    const bool pauses = second > 20 && second < 25;
    entered += pauses ? 0 : 10;
    if (second % 5 == 1) log.NoteTiming({.lasted = 5s, .waited = 1s});
    log.Add({.at = Instant(1s * second),
             .spent = {.lasted = 1s, .loading = pauses ? loading : 0s},
             .counts = {{.group = "0", .entered = entered}},
             .still_for = pauses ? 1s * (second - 20) : 0s,
             .gap = second == 25 ? 4s
                    : pauses     ? 0ms
                                 : 300ms});
  }
  return log;
}

TEST(TallyLog, APauseForASaveIsNoSlowness) {
  const TallyLog log = WithPause(0s);
  ASSERT_EQ(log.Slices().size(), 3U);
  EXPECT_EQ(log.Slices()[0].waited, 5s);
  EXPECT_EQ(log.Slices()[1].waited, 0s);
  EXPECT_EQ(log.total().collectives, 260);
  EXPECT_EQ(log.longest_gap(), 4s);
  EXPECT_EQ(log.timings(), std::vector{0.2});
}

TEST(TallyLog, APauseForTheLoaderIs) { EXPECT_EQ(WithPause(1s).Slices().at(0).waited, 1s); }

}  // namespace
}  // namespace rankrun
