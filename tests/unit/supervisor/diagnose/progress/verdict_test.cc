#include <gmock/gmock.h>

#include "supervisor/diagnose/progress/verdict.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {
namespace {

using testing::HasSubstr;
using testing::Not;
using enum Standstill::Reason;

// Ranks that have stood still for a minute, each after nine collectives in each of its groups.
class StillJob {
 public:
  explicit StillJob(int size, std::string backend = "nccl") : backend_(std::move(backend)) {
    std::vector<int> all;
    for (int rank = 0; rank < size; ++rank) {
      ranks.push_back({.stack = {.rank = rank, .frames = {{"/job/train.py", 7, "train"}}},
                       .id = {.rank = rank},
                       .state = {.still_for = 1min, .blocked_for = 1min},
                       .quiet_for = 1min,
                       .inactive_for = 1min,
                       .idle_for = 1min,
                       .gpu = rank});
      all.push_back(rank);
    }
    AddGroup("all", all);
  }

  void AddGroup(const std::string& name, const std::vector<int>& members) {
    int place = 0;
    for (const int rank : members)
      ranks[rank].state.counts.push_back(
          {backend_ + ":" + name, static_cast<int>(members.size()), place++, 9, 10min, true});
  }

  // They issue one more, and on GPUs spin.
  void Issue(const std::vector<int>& some, const std::string& group,
             Collective call = {"all_reduce"}) {
    call.group = backend_ + ":" + group;
    call.is_recorded = true;
    for (const int rank : some) {
      CollectiveState& state = ranks[rank].state;
      if (!call.peer)
        call.number = ++std::ranges::find(state.counts, call.group, &GroupCount::group)->entered;
      state.calls.push_back(call);
      if (backend_ == "nccl") Spin(rank);
    }
  }

  void Spin(int rank) {
    ranks[rank].state.gpu_busy_for = 1min;
    ranks[rank].idle_for = 0s;
  }

  void Time(const std::vector<int>& started) {
    for (HangSample& rank : ranks) rank.state.is_timed = true;
    for (const int rank : started) ranks[rank].state.calls.at(0).has_started = true;
  }

  void ForgetRecords() {
    for (HangSample& rank : ranks) {
      rank.state.calls.clear();
      for (GroupCount& count : rank.state.counts) count.is_recorded = false;
    }
  }

  HangVerdict Judge() const { return JudgeStandstill(ranks); }

  std::pair<Standstill::Reason, int> Outcome() const {
    const HangVerdict verdict = Judge();
    return {verdict.standstill.reason, verdict.culprit ? verdict.culprit->id.rank : -1};
  }

  std::string Text() const {
    std::string text;
    for (const Detail& line :
         AccountOf(Decoded<Cause>(Encode(CauseOf(Judge(), Standstill::End::kTimeout)))).details)
      text += line.label + " " + line.text + "\n";
    return text;
  }

  std::vector<HangSample> ranks;

 private:
  std::string backend_;
};

StillJob Mesh() {
  StillJob job(4);
  job.AddGroup("tp0", {0, 1});
  job.AddGroup("tp1", {2, 3});
  job.AddGroup("dp0", {0, 2});
  job.AddGroup("dp1", {1, 3});
  return job;
}

TEST(HangVerdict, WithoutWaitsOnlyAFrozenOrALoneRankIsNamed) {
  StillJob job(3);
  job.ranks[1].stack.frames[0].line = 99;
  EXPECT_EQ(job.Outcome(), std::pair(kNoneWaits, -1));
  job.ranks[2].stack.problem = StackProblem::kStopped;
  EXPECT_EQ(job.Outcome(), std::pair(kNoneWaits, 2));
  EXPECT_EQ(StillJob(1).Outcome(), std::pair(kNoneWaits, 0));
}

TEST(HangVerdict, ARankThatNeverIssuedTheCallIsNamedOnEachBackend) {
  for (const char* backend : {"nccl", "gloo"}) {
    StillJob job(3, backend);
    job.Issue({0, 2}, "all");
    EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 1));
    EXPECT_FALSE(job.Judge().is_proven);
    EXPECT_THAT(job.Text(), HasSubstr("ranks 0,2 waited 1 min in all_reduce #10"));
    job.ranks[1].fate = HangSample::Fate::kFinished;
    EXPECT_EQ(job.Outcome(), std::pair(kHasFinished, 1));
    EXPECT_FALSE(job.Judge().is_proven);
    job.ranks[1].state.has_last_counts = true;
    EXPECT_EQ(job.Judge().is_proven, backend == std::string("nccl"));
    job.ranks[1].fate = HangSample::Fate::kRunning;
    job.ForgetRecords();
    EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 1));
  }
}

TEST(HangVerdict, HigherCountsAreNoWaitIfTheRecorderShowsNoneOrThePeersAreOld) {
  StillJob job(2);
  job.ranks[1].state.counts[0].entered = 5;
  EXPECT_FALSE(job.Judge().has_waits());
  job.ranks[1].state.counts[0].entered = 0;
  EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 1));
  job.ForgetRecords();
  job.ranks[1].fate = HangSample::Fate::kFinished;
  EXPECT_FALSE(job.Judge().has_waits());
}

TEST(HangVerdict, OneRankThatWaitsAloneDoesNotMakeCulpritsOfAllOthers) {
  StillJob job(4);
  job.Issue({0}, "all", {"barrier"});
  EXPECT_EQ(job.Outcome(), std::pair(kSomeAreElsewhere, -1));
}

TEST(HangVerdict, RanksThatKeepTheGilWhileTheyWaitAreNotBlamed) {
  StillJob job(3);
  job.Issue({0, 2}, "all");
  for (const int rank : {0, 2}) {
    job.ranks[rank].state.is_silent = true;
    job.ranks[rank].state.counts[0].entered = 3;
  }
  EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 1));
  job.ForgetRecords();
  EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 1));
  job.Spin(1);
  EXPECT_EQ(job.Outcome().second, -1);
}

TEST(HangVerdict, ARankThatHasNeverToldAnythingIsStillMissed) {
  StillJob job(2);
  job.Issue({0}, "all");
  job.ranks[1].state = {};
  EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 1));
}

TEST(HangVerdict, SoIsOneThatHasNotMadeTheGroupYet) {
  StillJob job = Mesh();
  job.Issue({1}, "dp1");
  job.ranks[3].state.counts.resize(1);
  EXPECT_EQ(job.Outcome(), std::pair(kSomeAreUnseen, -1));
  job.ranks[1].state.counts.back().ranks = {1, 3};
  EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 3));
}

TEST(HangVerdict, DisagreementsAreShownSideBySideAndProvenOnlyIfTheyCannotPair) {
  const Collective sum{.name = "all_reduce", .elements = 4096, .dtype = "float32"};
  const std::tuple<Collective, Collective, Standstill::Reason, bool, const char*> kCases[] = {
      {sum,
       {.name = "barrier", .origin = {{"/job/log.py", 3, "log"}}},
       kDifferentCalls,
       true,
       "barrier #10 (log.py:3)"},
      {sum,
       {.name = "all_reduce", .elements = 4113, .dtype = "float32"},
       kDifferentSizes,
       true,
       "of 4,113 float32"},
      {sum,
       {.name = "all_reduce", .elements = 4096, .dtype = "float16"},
       kDifferentSizes,
       true,
       "of 4,096 float16"},
      {{.name = "all_reduce", .elements = 1}, {"barrier"}, kDifferentCalls, false, "barrier"},
      {sum, sum, kAllHaveIssued, false, "TORCH_NCCL_ENABLE_TIMING=1"}};
  for (const auto& [usual, odd, reason, is_proven, text] : kCases) {
    StillJob job(3);
    job.Issue({0}, "all", odd);
    job.Issue({1}, "all", usual);
    EXPECT_FALSE(job.Judge().is_proven) << text;
    job.Issue({2}, "all", usual);
    EXPECT_EQ(job.Outcome(), std::pair(reason, -1)) << text;
    EXPECT_EQ(job.Judge().is_proven, is_proven) << text;
    EXPECT_THAT(job.Text(), testing::AllOf(HasSubstr(text), Not(HasSubstr("network"))));
  }
}

TEST(HangVerdict, OnlyTimingTellsAGpuFromTheNetwork) {
  const std::tuple<std::vector<int>, Standstill::Reason, int> kCases[] = {
      {{0, 2}, kGpuIsLate, 1}, {{0, 1, 2}, kAllHaveStarted, -1}, {{}, kNoGpuHasStarted, -1}};
  for (const auto& [started, reason, culprit] : kCases) {
    StillJob job(3);
    job.Issue({0, 1, 2}, "all");
    job.Time(started);
    EXPECT_EQ(job.Outcome(), std::pair(reason, culprit));
    EXPECT_EQ(job.Text().find("network") != std::string::npos, reason == kAllHaveStarted);
  }
}

TEST(HangVerdict, ACallThatOneRankHasPassedDoesNotPointAtTheNetwork) {
  StillJob job(3);
  job.Issue({0, 1, 2}, "all");
  job.Time({0, 1, 2});
  job.ranks[0].state.calls[0].number = job.ranks[0].state.counts[0].entered = 11;
  EXPECT_EQ(job.Outcome(), std::pair(kCircle, -1));
}

TEST(HangVerdict, WaitsAreFollowedThroughAMesh) {
  StillJob job = Mesh();
  job.Issue({2}, "tp1");
  job.Issue({1}, "dp1");
  job.Issue({0}, "tp0");
  job.Issue({1}, "tp0");
  EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 3));
  EXPECT_THAT(job.Text(), HasSubstr("behind rank 0 "));
  job.Issue({3}, "dp1");
  job.Issue({3}, "tp1");
  EXPECT_EQ(job.Outcome(), std::pair(kAllHaveIssued, -1));
  EXPECT_THAT(job.Text(), HasSubstr("waiting ranks 1,3 "));
  job.Time({0, 1, 2});
  EXPECT_EQ(job.Outcome(), std::pair(kGpuIsLate, 3));
  EXPECT_THAT(job.Text(), HasSubstr("on GPU 3"));
}

TEST(HangVerdict, GroupsThatAreTakenInAnotherOrderAreACircle) {
  StillJob job(2);
  job.AddGroup("other", {0, 1});
  job.Issue({0}, "all");
  job.Issue({1}, "other");
  EXPECT_EQ(job.Outcome(), std::pair(kCircle, -1));
  job.ranks[1].state.calls[0].group = job.ranks[0].state.counts[1].group =
      job.ranks[1].state.counts[1].group = "gloo:7:0:2";
  EXPECT_THAT(job.Text(), HasSubstr("(train.py:7) of group 7, on the CPU and not over NCCL"));
}

TEST(HangVerdict, APipelineEndsAtTheStageThatWaitsForNoPeer) {
  StillJob job(4);
  job.AddGroup("stages", {1, 2, 3});
  job.Issue({0}, "all");
  job.Issue({2}, "stages", {.name = "recv", .peer = 0});
  job.Issue({3}, "stages", {.name = "recv", .peer = 1});
  EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 1));
  EXPECT_THAT(job.Text(), HasSubstr("recv from rank 1"));
  job.Issue({1}, "stages", {.name = "recv", .peer = 1});
  EXPECT_EQ(job.Outcome(), std::pair(kCircle, -1));
  job.ranks[1].state.calls[0].name = "send";
  EXPECT_EQ(job.Outcome(), std::pair(kAllHaveIssued, -1));
}

TEST(HangVerdict, RanksThatAreNotSeenAreNotGuessedAt) {
  StillJob job(3);
  job.Issue({0, 1}, "all");
  job.ranks.pop_back();
  EXPECT_EQ(job.Outcome(), std::pair(kSomeAreUnseen, -1));
}

TEST(HangVerdict, OnlyWorkThatCouldEndTheWaitIsProgress) {
  using Change = void (*)(StillJob&);
  const std::tuple<const char*, Change, bool> kCases[] = {
      {"the absent rank sleeps", [](StillJob&) {}, false},
      {"it computes, or a child of its does", [](StillJob& job) { job.ranks[1].idle_for = 0s; },
       true},
      {"it spins on a GPU that never ends", [](StillJob& job) { job.Spin(1); }, false},
      {"it evaluates on its GPU",
       [](StillJob& job) {
         job.Spin(1);
         job.ranks[1].state.blocked_for = 0s;
       },
       true},
      {"it replays graphs of 5 s",
       [](StillJob& job) {
         job.Spin(1);
         job.ranks[1].state.blocked_for = 5s;
       },
       true},
      {"the waiting rank's logger writes", [](StillJob& job) { job.ranks[0].inactive_for = 0s; },
       false},
      {"the waiting rank polls", [](StillJob& job) { job.ranks[0].state.blocked_for = 0s; }, false},
      {"the waiting rank saves meanwhile",
       [](StillJob& job) { job.ranks[0].state.blocked_for = job.ranks[0].inactive_for = 0s; },
       true},
      {"its call moves data",
       [](StillJob& job) { job.ranks[0].quiet_for = job.ranks[0].inactive_for = 0s; }, true}};
  for (const auto& [name, change, works] : kCases) {
    StillJob job(2);
    job.Issue({0}, "all");
    change(job);
    EXPECT_EQ(job.Judge().idle_for < 1min, works) << name;
  }
}

TEST(HangVerdict, OfSeveralLoaderWorkersNoneIsSingledOut) {
  StillJob job(2);
  job.Issue({0}, "all");
  RankStack& stack = job.ranks[1].stack;
  stack.frames.insert(stack.frames.begin(),
                      {"/x/site-packages/torch/utils/data/dataloader.py", 1, "_try_get_data"});
  stack.loaders = {{1, {{"/job/data.py", 4, "read"}}}, {2, {{"/job/data.py", 9, "decode"}}}};
  EXPECT_THAT(job.Text(), HasSubstr("its loader workers, which are at data.py:4, data.py:9"));
}

TEST(HangVerdict, TheVerdictOn1024NodesFitsAScreen) {
  StillJob job(8192);
  for (int rank = 0; rank < 8192; ++rank) {
    if (rank != 4711)
      job.Issue({rank}, "all",
                {.name = "all_reduce", .origin = {{"/job/train.py", rank % 50, "train"}}});
  }
  EXPECT_EQ(job.Outcome(), std::pair(kAbsent, 4711));
  EXPECT_LT(job.Text().size(), 1000U);
}

}  // namespace
}  // namespace rankrun
