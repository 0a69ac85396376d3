#include "supervisor/diagnose/progress/group.h"
#include "supervisor/diagnose/failure/recognise.h"

#include <gmock/gmock.h>

#include <functional>

namespace rankrun {
namespace {

TEST(Group, EachWayOfNotFormingIsToldApart) {
  using enum GroupProblem::Kind;
  using enum GroupState::Stage;
  using Change = std::function<void(GroupSample&, GroupSample&)>;
  const std::pair<Change, GroupProblem::Kind> cases[] = {
      {[](auto&, auto& b) { b.group.rank = 0; }, kSameNumber},
      {[](auto&, auto& b) { b.group.world_size = 4; }, kSizesDiffer},
      {[](auto& a, auto& b) { a.group.world_size = b.group.world_size = 4; }, kTooFewRanks},
      {[](auto&, auto& b) { b = {{.rank = 1}}; }, kAbsentRanks},
      {[](auto&, auto& b) { b.group.port = 7; }, kStoresDiffer},
      {[](auto&, auto& b) { b.group.stage = kDialling, b.group.address_is_loopback = true; },
       kLoopbackStore},
      {[](auto&, auto& b) { b.group.stage = kDialling, b.group.address_is_known = false; },
       kUnknownHost},
      {[](auto&, auto& b) { b.group.stage = kDialling, b.group.address_is_own = false; },
       kStoreUnreachable},
      {[](auto& a, auto& b) {
         a.group.stage = b.group.stage = kDialling,
         a.group.address_is_own = b.group.address_is_own = false;
       },
       kForeignAddress},
      {[](auto& a, auto& b) {
         a.group.stage = b.group.stage = kDialling, a.group.port = b.group.port = 7;
       },
       kUnservedPort},
      {[](auto& a, auto&) { a.group.joins = 2; }, kMadeAgain},
      {[](auto&, auto&) {}, kUnexplained}};
  for (const auto& [change, wanted] : cases) {
    GroupSample a{{.host = "a"},
                  {.stage = kConnecting,
                   .joins = 1,
                   .rank = 0,
                   .world_size = 2,
                   .address = "a",
                   .port = 1,
                   .expects_server = true}};
    GroupSample b = a;
    b.group.rank = b.id.rank = 1;
    b.id.host = "b";
    change(a, b);
    EXPECT_EQ(DiagnoseGroup({a, b}, {true, 1}).value().kind, wanted);
  }
}

TEST(Group, ThePeersAddressIsReadFromGloosAndNcclsErrors) {
  EXPECT_EQ(FindUnreachablePeer(
                "Gloo connectFullMesh failed with ... local=[10.0.0.1]:1, remote=[127.0.1.1]:2")
                ->address,
            "127.0.1.1");
  EXPECT_EQ(
      FindUnreachablePeer("NCCL error\nsocketStartConnect: Connect to 172.17.0.1<4567> failed")
          ->address,
      "172.17.0.1");
  EXPECT_FALSE(FindUnreachablePeer("NCCL error: cannot connect to the store"));
}

}  // namespace
}  // namespace rankrun
