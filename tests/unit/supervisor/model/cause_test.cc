#include <gmock/gmock.h>

#include "supervisor/model/plan.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {
namespace {

TEST(Cause, APlanSurvivesTheWire) {
  const Cause cause{.kind = CauseKind::kOom,
                    .rank = {{.rank = 7, .host = "n\"1"}},
                    .after = 1500ms,
                    .facts = {Detail{"a", "b"}, HangTimeout{1s, {3, 5}},
                              BudgetCrossed{.use = {.by_gpu = {{1, kGiB}}}}}};
  const Plan plan{
      .phase = Plan::Phase::kStopping, .counters = {3, 2, 1}, .findings = {.failure = cause}};
  const auto received = Decoded<Plan>(*Json::Parse(Encode(plan).Compact()));
  EXPECT_EQ(received, plan);
  EXPECT_THAT(received.findings.failure.value().Find<HangTimeout>()->late_heartbeats,
              testing::ElementsAre(3, 5));
  EXPECT_EQ(received.findings.failure.value().Find<BudgetCrossed>()->use.by_gpu.at(1), kGiB);
}

TEST(Cause, EveryFactHasWordsEvenIfAPeerSendsItEmpty) {
  int index = 0;
  for (Fact fact; (fact = Decoded<Fact>(Json::Array{index, Json::Object()})).index() == index;
       ++index) {
    const Account account = AccountOf({.facts = {fact}});
    // These are lists, or name a row, and then have nothing to show.
    if (fact.Get<RankStack>() || fact.Get<Recognised>() || fact.Get<LastWords>() ||
        fact.Get<Fellows>())
      continue;
    EXPECT_TRUE(!account.what.empty() || !account.details.empty() || !account.traceback.empty())
        << index;
  }
  EXPECT_GT(index, 30);
  EXPECT_EQ(AccountOf(Decoded<Cause>(*Json::Parse(R"({"facts":[[999,{}],7,[]]})"))).what, "");
}

}  // namespace
}  // namespace rankrun
