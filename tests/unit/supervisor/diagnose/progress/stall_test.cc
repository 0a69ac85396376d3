#include "supervisor/diagnose/progress/stall.h"

#include <gmock/gmock.h>

#include "base/text.h"
#include "supervisor/diagnose/progress/standstill.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

HangSample At(int rank, int line, const std::vector<GroupCount>& counts) {
  return {.stack = {rank, "node", 1, {{"/job/train.py", line, "train"}}},
          .collectives = CollectiveState{counts, 10min, 10min}};
}

HangSample In(const Collective& call, HangSample sample) {
  CollectiveState state = sample.collectives.value_or(CollectiveState());
  state.waits = true;
  state.call = call;
  sample.collectives = state;
  return sample;
}

HangSample OnGpu(HangSample sample) {
  if (sample.collectives) sample.collectives->on_gpu = true;
  return sample;
}

Stall StallOf(const std::vector<HangSample>& samples, bool has_all_ranks = true) {
  return DiagnoseStall(samples, has_all_ranks).value_or(Stall());
}

std::vector<int> Culprits(const std::vector<HangSample>& samples, bool has_all_ranks = true) {
  std::vector<int> ranks;
  for (const HangSample& one : StallOf(samples, has_all_ranks).culprits)
    ranks.push_back(one.stack.rank);
  return ranks;
}

std::string Told(const std::vector<HangSample>& samples) {
  return ClosingBlock("", AccountOf(CauseOf(StallOf(samples), Standstill::End::kTimeout)), {});
}

const Collective kAllReduce{"all_reduce", true, 6};

TEST(Stall, NoneWaitsSoThereIsNone) {
  EXPECT_FALSE(DiagnoseStall({At(0, 1, {{"0", 6}}), At(1, 2, {{"0", 5}})}, true));
}

TEST(Stall, TheChainOfGroupsEndsAtTheRankThatWaitsForNobody) {
  EXPECT_THAT(Culprits({In(kAllReduce, At(0, 1, {{"data", 6}})),
                        In(kAllReduce, At(1, 2, {{"data", 5}, {"tensor", 9}})),
                        At(2, 3, {{"tensor", 8}}), At(3, 4, {{"unrelated", 1}})}),
              ElementsAre(2));
}

TEST(Stall, OneRankThatWaitsAloneDoesNotMakeCulpritsOfAllOthers) {
  EXPECT_THAT(
      Culprits({In(kAllReduce, At(0, 1, {{"0", 6}})), At(1, 2, {{"0", 5}}), At(2, 2, {{"0", 5}})}),
      IsEmpty());
}

TEST(Stall, ASilentRankIsAbsentUnlessItPolls) {
  HangSample silent = At(1, 2, {});
  silent.collectives = CollectiveState{.counts = {{"0", 5}}, .is_silent = true};
  const HangSample waiting = In(kAllReduce, At(0, 1, {{"0", 6}}));
  EXPECT_THAT(Culprits({waiting, silent}), ElementsAre(1));
  silent.stack.frames[0].source = "while not work.is_completed():";
  EXPECT_FALSE(DiagnoseStall({waiting, silent}, true));
}

TEST(Stall, OnAGpuTheCountsTellWhateverLineARankHaltsAt) {
  const HangSample ahead = OnGpu(At(0, 1, {{"0", 9}}));
  EXPECT_THAT(Culprits({ahead, OnGpu(At(1, 2, {{"0", 5}}))}), ElementsAre(1));
  EXPECT_THAT(Culprits({ahead, OnGpu(In({}, At(1, 2, {{"0", 5}})))}), ElementsAre(1));
  EXPECT_THAT(Culprits({ahead, OnGpu(In(kAllReduce, At(1, 2, {{"0", 6}})))}), IsEmpty());
}

TEST(Stall, WithoutAllRanksOnlyCountsNameOne) {
  const std::vector<HangSample> samples = {In({"recv", true}, At(0, 1, {{"0", 5}})),
                                           At(1, 2, {{"0", 5}})};
  EXPECT_THAT(Culprits(samples), ElementsAre(1));
  EXPECT_THAT(Culprits(samples, false), IsEmpty());
}

TEST(Stall, DifferentSizesAreShownSideBySide) {
  const std::string words = Told({In({"all_reduce", true, 6, 1024, "int64"}, At(0, 1, {{"0", 6}})),
                                  In({"all_reduce", true, 6, 8, "int64"}, At(1, 1, {{"0", 6}}))});
  EXPECT_THAT(words,
              HasSubstr("rank 0 waited 10 min in all_reduce #6 of 1,024 int64 (train.py:1)"));
  EXPECT_THAT(words, HasSubstr("different sizes"));
}

TEST(Stall, WhereNoRankIsMissingTheDisagreementIsNamed) {
  const std::tuple<Collective, Collective, const char*> kCases[] = {
      {kAllReduce, {"broadcast", true, 6}, "in different calls"},
      {{"recv", true, 0, {}, "", 1}, {"recv", true, 0, {}, "", 0}, "each waits for a send or recv"},
      {kAllReduce, kAllReduce, "look at the groups that they use"}};
  for (const auto& [first, second, wanted] : kCases) {
    const std::vector<HangSample> samples = {In(first, At(0, 1, {{"0", 6}})),
                                             In(second, At(1, 2, {{"0", 6}}))};
    EXPECT_THAT(Culprits(samples), IsEmpty());
    EXPECT_THAT(Told(samples), HasSubstr(wanted));
  }
}

TEST(Stall, APipelineEndsAtTheStageThatWaitsForNoPeer) {
  const auto receives = [](int rank) {
    return In({"recv", true, 0, {}, "", rank - 1}, At(rank, 1, {}));
  };
  EXPECT_THAT(Culprits({At(0, 2, {}), receives(1), receives(2)}), ElementsAre(0));
}

TEST(Stall, OfSeveralLoaderWorkersNoneIsSingledOut) {
  const auto worker_at = [](int line) {
    return PythonStack{7, {{"/job/data.py", line, "get", "read()"}}};
  };
  const std::pair<std::vector<PythonStack>, const char*> kCases[] = {
      {{worker_at(5)}, "its loader worker, which is at data.py:5: read()"},
      {{worker_at(5), worker_at(9)}, "its loader workers, which are at data.py:5, data.py:9"},
      {{worker_at(5), {8, {}, StackProblem::kStopped}}, "pid 8 shows no stack: it is stopped"}};
  for (const auto& [loaders, wanted] : kCases) {
    HangSample late = At(1, 2, {{"0", 5}});
    late.stack.frames.insert(late.stack.frames.begin(),
                             {"/site-packages/torch/utils/data/dataloader.py", 1, "_try_get_data"});
    late.stack.loaders = loaders;
    EXPECT_THAT(Told({In(kAllReduce, At(0, 1, {{"0", 6}})), late}), HasSubstr(wanted));
  }
}

TEST(Stall, RanksThatPollAtDifferentLinesOfALoopWaitTogether) {
  const Collective polled{"all_reduce", false, 6};
  EXPECT_THAT(Told({In(polled, At(0, 7, {{"0", 6}})), In(polled, At(1, 8, {{"0", 6}}))}),
              HasSubstr("ranks 0-1 waited 10 min in all_reduce #6"));
}

TEST(Stall, TheVerdictOn1024NodesFitsAScreen) {
  std::vector<HangSample> samples;
  samples.reserve(8192);
  for (int rank = 0; rank < 8192; ++rank) {
    samples.push_back(rank == 5000 ? At(rank, 41, {{"0", 5}})
                                   : In(kAllReduce, At(rank, 100 + rank % 64, {{"0", 6}})));
  }
  const std::string words = Told(samples);
  EXPECT_THAT(words, HasSubstr("rank 5000 is at train.py:41"));
  EXPECT_LE(Split(words, '\n').size(), 12U);
  EXPECT_LE(words.size(), 12U * 100);
  EXPECT_LE(Encode(CauseOf(StallOf(samples), Standstill::End::kTimeout)).Compact().size(),
            64 * kKiB);
}

TEST(Stall, ANoticeWaitsForFiveTimesTheLongestGap) {
  EXPECT_EQ(WaitWorthNotice(1min, 1s, false), 1min);
  EXPECT_EQ(WaitWorthNotice(1min, 1s, true), 5min);
  EXPECT_EQ(WaitWorthNotice(1min, 2min, false), 10min);
}

}  // namespace
}  // namespace rankrun
