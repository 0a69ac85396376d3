#include "supervisor/model/activity.h"

#include <gmock/gmock.h>

#include "tests/support/samples.h"

namespace rankrun {
namespace {

TEST(Activity, WorkShowsButSpinningAndLoggingDoNot) {
  const struct {
    RankSample sample;
    bool is_active;
  } kCases[] = {{{.faults = 5000}, true},
                {{.transferred = kMiB}, true},
                {{.memory = SampleOf(0s, 50)}, true},
                {{.cpu = 1s}, false},
                {{.faults = 10, .transferred = kKiB}, false}};
  for (auto [sample, is_active] : kCases) {
    ActivityTracker tracker(kStart);
    sample.memory.at = kStart + 1s;
    tracker.Add(sample);
    EXPECT_EQ(tracker.active_at() > kStart, is_active);
  }
}

}  // namespace
}  // namespace rankrun
