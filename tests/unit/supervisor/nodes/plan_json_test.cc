#include "supervisor/nodes/plan_json.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

TEST(Membership, APlanSurvivesTheWire) {
  const Cause cause{
      .kind = CauseKind::kOom, .rank = 7, .host = "n\"1", .after = 1500ms, .details = {{"a", "b"}}};
  const Plan plan{
      .phase = Plan::Phase::kStopping, .counters = {3, 2, 1}, .findings = {.failure = cause}};
  EXPECT_EQ(Decoded<Plan>(*Json::Parse(Encode(plan).Compact())), plan);
}

TEST(Membership, APlanOfProtocolVersionOneReadsTheSame) {
  const auto plan = Decoded<Plan>(*Json::Parse(R"({"phase":4,"ledger":{"restarts":2},
      "interlude":{"kind":1,"cause":{"kind":8}}})"));
  EXPECT_EQ(plan.phase, Plan::Phase::kStopping);
  EXPECT_EQ(plan.counters.restarts, 2);
  EXPECT_EQ(plan.restart->kind, Restart::Kind::kRecycle);
  EXPECT_EQ(plan.restart->cause->kind, CauseKind::kHang);
  EXPECT_EQ(Decoded<NodeStatus>(*Json::Parse(R"({"seat":{"nodes":3}})")).placement->nodes, 3);
}

}  // namespace
}  // namespace rankrun
