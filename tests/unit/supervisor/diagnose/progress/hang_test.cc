#include "supervisor/diagnose/progress/hang.h"

#include <gmock/gmock.h>

#include <functional>

namespace rankrun {
namespace {

const std::vector<Frame> kInCollective = {
    {"/x/site-packages/torch/distributed/distributed_c10d.py", 9, "barrier"}};

const std::vector<Frame> kInBackward = {
    {"/x/site-packages/torch/autograd/graph.py", 9, "_engine_run_backward"}};

const std::vector<Frame> kInOwnCode = {{"train.py", 9, "load", "data = queue.get()"}};

// Returns the culprit, if two ranks that stay like this for ever are ever taken for hung.
std::optional<int> Culprit(HangSample first, HangSample second,
                           const std::function<void(HangSample&, HangSample&)>& change = {}) {
  HangDetector judge(80s);
  second.stack.rank = 1;
  for (Duration age = 10s; age < 1h; age += 10s) {
    first.still_for = second.still_for = age;
    if (change) change(first, second);
    if (const auto hang = judge.Observe({first, second}, Instant() + age)) {
      EXPECT_EQ(age, 80s);
      return hang->suspect.sample.stack.rank;
    }
  }
  return std::nullopt;
}

HangSample Idle(const std::vector<Frame>& frames) { return {.stack = {.frames = frames}}; }

HangSample Busy(const std::vector<Frame>& frames) {
  return {.stack = {.frames = frames}, .busy = true};
}

TEST(Hang, ARankThatIsIdleOutsideACollectiveIsStuck) {
  EXPECT_EQ(Culprit(Idle(kInCollective), Idle(kInOwnCode)), 1);
  EXPECT_EQ(Culprit(Busy(kInOwnCode), Idle(kInOwnCode)), 1);  // NCCL spins at any line
}

TEST(Hang, NoPeerIsSaidToWaitIfNoneIsInACollective) {
  HangDetector judge(10s);
  std::optional<Hang> hang;
  HangSample first = Idle(kInOwnCode);
  HangSample second = Idle({{"train.py", 20, "nap"}});
  second.stack.rank = 1;
  for (Duration age = 10s; !hang && age < 1h; age += 10s) {
    first.still_for = second.still_for = age;
    hang = judge.Observe({first, second}, Instant() + age);
  }
  ASSERT_TRUE(hang);
  EXPECT_EQ(hang->suspect.sign, Suspect::Sign::kNoneInCollective);
}

TEST(Hang, ABusyRankIsWorkingWhileTheOthersMayWaitForIt) {
  EXPECT_FALSE(Culprit(Busy(kInOwnCode), Idle(kInCollective)));
  EXPECT_FALSE(Culprit(Busy(kInOwnCode), Idle(kInBackward)));
  EXPECT_FALSE(Culprit(Busy(kInOwnCode), Busy(kInCollective)));
  EXPECT_FALSE(Culprit(Busy({}), Idle({})));
}

TEST(Hang, AMovingStackOrTrafficOnAllIdleRanksIsProgress) {
  EXPECT_FALSE(Culprit(Busy(kInOwnCode), Idle(kInOwnCode), [](HangSample& first, HangSample&) {
    first.stack.frames[0].function += "x";
  }));
  const auto talk = [](HangSample& first, HangSample& second) {
    second.active_links = first.active_links = {7};
  };
  const auto log = [](HangSample& first, HangSample& second) {
    first.active_links = {7};
    second.active_links = {8};
  };
  EXPECT_EQ(Culprit(Idle(kInCollective), Idle(kInOwnCode), log), 1);
  EXPECT_FALSE(Culprit(Idle(kInOwnCode), Idle(kInOwnCode), talk));
  EXPECT_EQ(Culprit(Busy(kInCollective), Idle(kInOwnCode), talk), 1);
}

TEST(Hang, AFrozenRankIsStuckWhateverItsPeersDo) {
  EXPECT_EQ(Culprit(Busy(kInOwnCode), {.stack = {.problem = StackProblem::kStopped}}), 1);
  EXPECT_EQ(Culprit(Idle(kInOwnCode), {.stack = {.problem = StackProblem::kStopped}}), 1);
}

TEST(Hang, OnlyWholeWordsOutsideCommentsMarkAWait) {
  const auto may_wait = [](const char* line) {
    return MayWaitForPeers({{"train.py", 1, "f", line}});
  };
  EXPECT_TRUE(may_wait("self._store.get(key)"));
  EXPECT_TRUE(may_wait("total += loss.item()"));
  EXPECT_FALSE(may_wait("x = datastore.read()"));
  EXPECT_FALSE(may_wait("queue.get()  # before the barrier"));
}

TEST(Hang, OnlyOneNodeAsksAtFirst) {
  EXPECT_EQ(StillnessToAsk(80s, 0, 4, 0s), 10s);
  EXPECT_EQ(StillnessToAsk(80s, 2, 4, 1h), 60s);
  EXPECT_EQ(StillnessToAsk(80s, 2, 4, 5s), Duration::max());
}

}  // namespace
}  // namespace rankrun
