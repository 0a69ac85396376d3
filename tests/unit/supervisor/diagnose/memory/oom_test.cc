#include "supervisor/diagnose/memory/oom.h"

#include <gmock/gmock.h>

#include "tests/support/samples.h"

namespace rankrun {
namespace {

TEST(OomDetector, AKillCountsOnlyIfTheRankWasNotSeenWellAfterIt) {
  const struct {
    int rounds_well;
    bool of_helper, saw_death;
    Duration later;
    bool wanted;
  } kCases[] = {{0, false, false, 0s, true},
                {1, false, false, 0s, true},   // the count rises before the victim shows it
                {2, false, false, 0s, false},  // so that was a neighbour's
                {2, true, false, 5s, false},
                {2, true, true, 5s, true},
                {2, true, true, 1min, false},
                {2, false, true, 5s, false}};
  for (const auto& [rounds_well, of_helper, saw_death, later, wanted] : kCases) {
    OomDetector detector;
    detector.Follow(0, {});
    for (int round = 0; round < rounds_well; ++round) {
      detector.NoteKills(1);
      detector.Observe(RanksOf({100})[0], true, saw_death && round == 0);
    }
    EXPECT_EQ(detector.Attribute(IdOf(0), of_helper, {.kills = 1}, kStart + later).has_value(),
              wanted)
        << rounds_well << of_helper << saw_death;
  }
}

TEST(OomDetector, ItIsTheBudgetIfTheRanksOwnCgroupRanOutInThisAttempt) {
  OomDetector detector;
  detector.Follow(0, {3, 1});
  EXPECT_FALSE(detector.Attribute(IdOf(0), false, {3, 1}, kStart));
  EXPECT_FALSE(detector.Attribute(IdOf(0), false, {4, 1}, kStart)->by_budget);
  EXPECT_TRUE(detector.Attribute(IdOf(0), false, {4, 2}, kStart)->by_budget);
}

}  // namespace
}  // namespace rankrun
