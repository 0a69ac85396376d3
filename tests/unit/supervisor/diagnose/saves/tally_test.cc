#include "supervisor/diagnose/saves/tally.h"

#include <gmock/gmock.h>

#include "tests/support/job_driver.h"

namespace rankrun {
namespace {

struct TwoSavingNodes {
  int Update(bool has_lost_node = false) {
    tally.Update({{"a", nodes.data()}, {"b", &nodes[1]}}, has_lost_node, plan, now);
    return plan.saves.count;
  }
  int Writes(int node) {
    nodes.at(node).saves = {nodes.at(node).saves.count + 1, "last", "last/shard", kMiB};
    return Update();
  }
  int Trains(int node) {
    nodes.at(node).save_progress.parts = plan.save_progress.parts;
    return Update();
  }

  std::array<NodeState, 2> nodes = {NodeState{.done = false}, NodeState{.done = false}};
  SaveTally tally;
  Plan plan;
  Instant now = Instant() + 1h;
};

TEST(SavesOfNodes, OneIsWholeOnceAllThatWroteLastTimeHaveAndAllHaveTrained) {
  TwoSavingNodes job;
  EXPECT_THAT((std::array{job.Writes(0), job.Trains(0), job.Writes(1), job.Trains(1), job.Trains(0),
                          job.Writes(0), job.Trains(0), job.Trains(1)}),
              testing::ElementsAre(0, 0, 0, 0, 1, 1, 1, 1));
  for (NodeState& node : job.nodes) node.save_progress.is_gate_closed = true;
  job.Update();
  EXPECT_TRUE(job.plan.save_progress.holds_stop);
  for (NodeState& node : job.nodes) node.done = true;
  EXPECT_EQ(job.Update(), 1);
  EXPECT_TRUE(job.plan.saves.unsure == "last" && job.plan.saves.has_overwritten);
}

TEST(SavesOfNodes, OneThatAHangHasKeptFromBeingConfirmedKeepsItsAge) {
  TwoSavingNodes job;
  for (const int node : {0, 1}) job.Writes(node);
  job.now += 10min;
  for (NodeState& node : job.nodes) node.done = true;
  EXPECT_EQ(job.Update(), 1);
  EXPECT_EQ(job.plan.saves.known_after, 10min);
}

TEST(SavesOfNodes, AtTheEndANodeThatIsOneAheadHasHalfASave) {
  TwoSavingNodes job;
  for (const int node : {0, 1, 0}) job.Writes(node);
  for (NodeState& node : job.nodes) node.done = true;
  EXPECT_EQ(job.Update(), 0);
}

TEST(StopsAndSaves, TheSignalWaitsForTheSaveAndLongerForOneThatReplacesTheLast) {
  JobDriver run({.waits_for_saves = true}, 1);
  EXPECT_EQ(run.Send(event::StopRequested{SIGTERM}), "");
  EXPECT_EQ(run.Send(event::SavesChanged{.may_stop = true}), "15>0");

  for (const bool is_replacing : {false, true}) {
    JobDriver slow({.waits_for_saves = true}, 1);
    slow.Send(event::StopRequested{SIGTERM});
    slow.Send(event::SavesChanged{.waits_for_save = true, .is_replacing = is_replacing});
    EXPECT_EQ(slow.After(27s), is_replacing ? "" : "15>0");
    EXPECT_EQ(slow.After(5min), is_replacing ? "15>0 kill>0" : "kill>0");
  }
}

}  // namespace
}  // namespace rankrun
