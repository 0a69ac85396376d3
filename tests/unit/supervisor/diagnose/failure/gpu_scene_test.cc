#include <gmock/gmock.h>
#include <csignal>

#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/fellows.h"
#include "supervisor/diagnose/failure/gpu_scene.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {
namespace {

using testing::HasSubstr;

std::string BlockOf(const Cause& cause) {
  const Account account = AccountOf(cause);
  return ClosingBlock(Headline(account), account, {});
}

// Three ranks and four GPUs, of which the job sees the last `visible`.
NodeSnapshot NodeWhoseRanksUse(const std::vector<int>& ordinals, int visible) {
  NodeSnapshot node{.slots = 3, .gpus_at_start = DriverSample()};
  for (int gpu = 0; gpu < 4; ++gpu)
    node.gpus_at_start->gpus.push_back({.index = gpu,
                                        .is_visible = gpu >= 4 - visible,
                                        .ordinal = gpu - 4 + visible,
                                        .uuid = "GPU-" + std::to_string(gpu)});
  for (int rank = 0; rank < 3; ++rank) {
    node.rows.push_back({{rank, rank, rank, rank, 0, "node7"}, rank + 1});
    if (rank < std::ssize(ordinals)) node.pythons[rank + 1].gpu = ordinals[rank];
  }
  return node;
}

Cause FailureOfRank1(const NodeSnapshot& node, const std::string& error) {
  FailureFacts facts{.traceback = "  File \"t.py\", line 3, in f\nRuntimeError: " + error,
                     .id = node.rows[1].id,
                     .status = {{.code = 1}}};
  AddGpus(node, {}, "", facts);
  return Explain(facts);
}

TEST(GpuScene, OnlyAnXidOfItsOwnGpuMakesAFaultTheHardwares) {
  const Cause fault =
      FailureOfRank1(NodeWhoseRanksUse({0, 1, 2}, 3), "CUDA error: unspecified launch failure");
  for (const auto& [xid, is_hardware] : {std::pair(Xid{79, 2, "node7"}, true),
                                         {{13, 2, "node7"}, false},
                                         {{79, 1, "node7"}, false},
                                         {{79, 2, "node8"}, false}}) {
    Cause cause = fault;
    AddXids({xid}, cause);
    const std::string block = BlockOf(cause);
    EXPECT_THAT(block, HasSubstr("GPU 2 (GPU-2) of node7"));
    EXPECT_THAT(block, HasSubstr("Xid " + std::to_string(xid.number)));
    EXPECT_EQ(ClassOf(cause) == FailureClass::kNode, is_hardware) << block;
    EXPECT_EQ(block.find("lost its GPU") != std::string::npos, is_hardware) << block;
    EXPECT_EQ(block.find("t.py:3 is only where") == std::string::npos, is_hardware) << block;
  }
}

TEST(GpuScene, TheSpreadOfRanksTellsTooFewGpusFromAMissingSetDevice) {
  const std::tuple<std::vector<int>, int, const char*, const char*, const char*> kCases[] = {
      {{0, 0, 0}, 4, "Duplicate GPU detected", "ranks 0-2 on GPU 0", "set_device"},
      {{0, 1, 0}, 2, "Duplicate GPU detected", "ranks 0,2 on GPU 2", "--nproc-per-node 2"},
      {{},
       2,
       "CUDA error: invalid device ordinal",
       "runs 3 ranks and sees 2 GPUs",
       "--nproc-per-node 2"},
      {{}, 4, "CUDA error: invalid device ordinal", "asked for a GPU beyond those", "set_device"}};
  for (const auto& [ordinals, visible, error, seen, remedy] : kCases) {
    EXPECT_THAT(BlockOf(FailureOfRank1(NodeWhoseRanksUse(ordinals, visible), error)),
                testing::AllOf(HasSubstr(seen), HasSubstr(remedy)));
  }
}

TEST(Fellows, AnErrorIsSaidToBeOnAllRanksOnlyOnceEveryNodeHasIt) {
  const auto node_with = [](int first_rank, const char* error, const char* other_error) {
    FailureFacts first{.traceback = error, .id = {.rank = first_rank}, .world_size = 4};
    const FailureFacts other{.traceback = other_error, .id = {.rank = first_rank + 1}};
    first.fellows = FellowsOf(first, {&first, &other});
    return Explain(first);
  };
  const char* lost = "RuntimeError: Connection closed by peer";
  const Cause here = node_with(0, "ValueError: 0x7f3a has 3", "ValueError: 0x7fb0 has 12");
  const std::pair<Cause, const char*> kCases[] = {
      {node_with(2, "ValueError: 0x1 has 1", "ValueError: 0x2 has 2"),
       "all 4 ranks failed with this same error"},
      {node_with(2, "ValueError: 0x1 has 1", lost),
       "ranks 0-2 failed with this same error\n  others   rank 3 failed only"},
      {node_with(2, lost, lost), "ranks 2-3 failed only for want of a peer"},
      {node_with(2, "KeyError: 1", "KeyError: 1"),
       "ranks 0-1 failed with this same error\n  ValueError"}};
  for (const auto& [elsewhere, wanted] : kCases) {
    Cause cause = here;
    AddFellows(elsewhere, cause);
    EXPECT_THAT(BlockOf(cause), HasSubstr(wanted));
  }
}

}  // namespace
}  // namespace rankrun
