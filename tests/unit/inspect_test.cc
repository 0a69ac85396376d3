#include <gmock/gmock.h>

#include <functional>

#include "supervisor/inspect/history.h"
#include "supervisor/policy/hang.h"

namespace rankrun {
namespace {

const std::vector<Frame> kInCollective = {
    {"/x/torch/distributed/distributed_c10d.py", 9, "barrier"}};
const std::vector<Frame> kInBackward = {{"/x/torch/autograd/graph.py", 9, "_engine_run_backward"}};
const std::vector<Frame> kInOwnCode = {{"train.py", 9, "load", "data = queue.get()"}};

// Returns the culprit, if two ranks that stay like this for ever are ever taken for hung.
std::optional<int> Culprit(Pulse first, Pulse second,
                           const std::function<void(Pulse&, Pulse&)>& change = {}) {
  HangJudge judge(80s);
  second.stack.rank = 1;
  for (Duration age = 10s; age < 1h; age += 10s) {
    first.still_for = second.still_for = age;
    if (change) change(first, second);
    if (const auto hang = judge.Observe({first, second}, Instant() + age)) {
      EXPECT_EQ(age, 80s);
      return hang->rank;
    }
  }
  return std::nullopt;
}

Pulse Idle(const std::vector<Frame>& frames) { return {.stack = {.frames = frames}}; }
Pulse Busy(const std::vector<Frame>& frames) { return {.stack = {.frames = frames}, .busy = true}; }

TEST(Hang, ARankThatIsIdleOutsideACollectiveIsStuck) {
  EXPECT_EQ(Culprit(Idle(kInCollective), Idle(kInOwnCode)), 1);
  EXPECT_EQ(Culprit(Busy(kInOwnCode), Idle(kInOwnCode)), 1);  // NCCL spins at any line
}

TEST(Hang, NoPeerIsSaidToWaitIfNoneIsInACollective) {
  HangJudge judge(10s);
  std::optional<Cause> hang;
  Pulse first = Idle(kInOwnCode);
  Pulse second = Idle({{"train.py", 20, "nap"}});
  second.stack.rank = 1;
  for (Duration age = 10s; !hang && age < 1h; age += 10s) {
    first.still_for = second.still_for = age;
    hang = judge.Observe({first, second}, Instant() + age);
  }
  ASSERT_TRUE(hang);
  EXPECT_EQ(hang->details.at(1).text, "no rank is in a collective, and none stands out");
}

TEST(Hang, ABusyRankIsWorkingWhileTheOthersMayWaitForIt) {
  EXPECT_FALSE(Culprit(Busy(kInOwnCode), Idle(kInCollective)));
  EXPECT_FALSE(Culprit(Busy(kInOwnCode), Idle(kInBackward)));
  EXPECT_FALSE(Culprit(Busy(kInOwnCode), Busy(kInCollective)));
  EXPECT_FALSE(Culprit(Busy({}), Idle({})));
}

TEST(Hang, AMovingStackOrTrafficOnAllIdleRanksIsProgress) {
  EXPECT_FALSE(Culprit(Busy(kInOwnCode), Idle(kInOwnCode),
                       [](Pulse& first, Pulse&) { first.stack.frames[0].function += "x"; }));
  const auto talk = [](Pulse& first, Pulse& second) {
    second.active_links = first.active_links = {7};
  };
  const auto log = [](Pulse& first, Pulse& second) {
    first.active_links = {7};
    second.active_links = {8};
  };
  EXPECT_EQ(Culprit(Idle(kInCollective), Idle(kInOwnCode), log), 1);
  EXPECT_FALSE(Culprit(Idle(kInOwnCode), Idle(kInOwnCode), talk));
  EXPECT_EQ(Culprit(Busy(kInCollective), Idle(kInOwnCode), talk), 1);
}

TEST(Hang, AFrozenRankIsStuckWhateverItsPeersDo) {
  EXPECT_EQ(Culprit(Busy(kInOwnCode), {.frozen = true}), 1);
  EXPECT_EQ(Culprit(Idle(kInOwnCode), {.frozen = true}), 1);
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

TEST(History, AMonthStaysBoundedAndKeepsItsPeak) {
  std::vector<MemoryRow> rows;
  for (int second = 0; second < 30 * 86400; second += 10) {
    rows.push_back({1e9 + second, second / 1000, 0, {{second == 5000 ? kGiB : kMiB}}});
    if (rows.size() == 200) Thin(rows, 100);
  }
  EXPECT_LT(rows.size(), 200);
  EXPECT_EQ(rows.front().ranks[0].own, kGiB);
  for (size_t at = 1; at < rows.size(); ++at) EXPECT_LT(rows[at].time - rows[at - 1].time, 86400);
}

}  // namespace
}  // namespace rankrun
