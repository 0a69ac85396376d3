#include <gtest/gtest.h>

#include "supervisor/report/notification.h"
#include "supervisor/report/time_ledger.h"

namespace rankrun {
namespace {

TEST(TimeLedger, EachSecondIsCountedOnce) {
  const auto at = [](int seconds) { return Instant() + seconds * 1s; };
  TimeLedger ledger(at(0), true);
  ledger.Add({.started_at = at(1),
              .steps_began_at = at(10),
              .ended_at = at(100),
              .hung = 30s,
              .saved_at = at(50),
              .is_redone = true});
  ledger.AddWait(5s);
  ledger.Add({.started_at = at(106), .ended_at = at(108), .saved_at = at(50), .is_redone = true});
  ledger.Add(
      {.started_at = at(109), .steps_began_at = at(110), .ended_at = at(200), .saved_at = at(190)});
  const TimeUse use = ledger.Until(at(201));
  EXPECT_EQ(std::tuple(use.training, use.redone, use.hung, use.waiting, use.starting),
            std::tuple(130s, 20s, 30s, 5s, 16s));
  EXPECT_EQ(TimeLedger(at(0), false).Until(at(1)).redone, std::nullopt);
}

TEST(TimeLedger, AJobThatMadeNoStepHasLostNone) {
  TimeLedger ledger(Instant(), true);
  ledger.Add({.started_at = Instant() + 1s, .ended_at = Instant() + 6s, .is_redone = true});
  ledger.Add({.started_at = Instant() + 7s, .ended_at = Instant() + 9s});
  EXPECT_EQ(Describe(ledger.Until(Instant() + 9s)),
            "2 s running, 2 s starting and stopping, 5 s in attempts that were lost");
}

TEST(NotificationLimit, FiveComeAtOnceAndThenOneInTenMinutes) {
  NotificationLimit limit;
  int sent = 0;
  for (Duration since = 0s; since < 65min; since += 1s)
    sent += limit.Admits(Instant() + 1h + since) ? 1 : 0;
  EXPECT_EQ(sent, 11);
}

}  // namespace
}  // namespace rankrun
