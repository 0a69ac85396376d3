#include <gtest/gtest.h>

#include "supervisor/diagnose/memory/recycle.h"

namespace rankrun {
namespace {

// Returns what it expects after the last of those uses, each in MiB at a save.
Bytes ForecastAfter(const std::vector<Bytes>& uses) {
  SaveForecast forecast(true);
  Instant now;
  Bytes expected = 0;
  for (const Bytes used : uses) {
    forecast.NoteSave(now += 1min);
    expected = forecast.UseAtNextSave(0, {.used = used * kMiB});
  }
  return expected / kMiB;
}

TEST(SaveForecast, AgainstAHardLimitOnlyRepeatedGrowthCounts) {
  EXPECT_EQ(ForecastAfter({100, 900}), 0);
  EXPECT_EQ(ForecastAfter({100, 100, 900}), 0);
  EXPECT_EQ(ForecastAfter({900, 901, 902}), 0);
  EXPECT_EQ(ForecastAfter({100, 180, 260}), 410);
}

}  // namespace
}  // namespace rankrun
