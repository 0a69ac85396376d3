#include "supervisor/diagnose/progress/bottleneck.h"

#include <gmock/gmock.h>

#include "supervisor/report/wording/pace.h"

namespace rankrun {
namespace {

using testing::HasSubstr;

Frame OfTorch(const std::string& file, const char* function) {
  return {"/env/site-packages/torch/" + file, 1, function};
}

const Frame kLoop{"/job/train.py", 20, "train"};
const Frame kMetric{"/job/train.py", 30, "metric"};
const Frame kDecode{"/job/data.py", 41, "__getitem__"};
const Frame kNext = OfTorch("utils/data/dataloader.py", "__next__");
const Frame kFetch = OfTorch("utils/data/_utils/fetch.py", "fetch");
const Frame kModule = OfTorch("nn/modules/module.py", "_call_impl");

const Glance kInOperator{{OfTorch("nn/functional.py", "linear"), kLoop}};
const Glance kWaitsForData{{OfTorch("utils/data/dataloader.py", "_try_get_data"), kNext, kLoop}};
const Glance kLoadsItself{{kDecode, kFetch, kNext, kLoop}};
const Glance kInOwnCode{.frames = {kMetric, kLoop}, .had_gil = true};
const Glance kHeldUp{.frames = {kLoop}, .is_held_up = true};
const Glance kSaves{{OfTorch("serialization.py", "save"), kLoop}};
const Glance kWorkerDecodes{
    {kDecode, kFetch, OfTorch("utils/data/_utils/worker.py", "_worker_loop")}};

struct Profiled {
  // Each glance with its percentage of the time.
  Profiled& Rank(std::initializer_list<std::pair<Glance, int>> parts, int worker_percent = -1) {
    RankProfile& profile =
        ranks.emplace_back(RankProfile{.id = {static_cast<int>(ranks.size())}, .cores = cores});
    for (auto [glance, percent] : parts) {
      glance.on_gpu = on_gpu;
      glance.time = percent * 100ms;
      glance.queued = glance.time * queued_percent / 100;
      glance.ran = glance.time - glance.queued;
      profile.AddOwn(glance, false);
    }
    Glance work = kWorkerDecodes;
    work.time = work.ran = worker_percent * 100ms;
    if (worker_percent >= 0) profile.AddOfWorker(work, false);
    profile.workers = worker_percent >= 0 ? 2 : 0;
    return *this;
  }

  // By way of the wire.
  std::string Verdict() const {
    const Breakdown all = BreakDown(Decoded<std::vector<RankProfile>>(Encode(ranks)));
    return VerdictOn(all) + " / " + AdviceOn(all);
  }

  bool on_gpu = true;
  Cores cores{16, 4, 12};
  int queued_percent = 0;
  std::vector<RankProfile> ranks;
};

TEST(Bottleneck, StarvedGpusGetTheWorkersLineAndWhatTheCoresAllow) {
  const auto starved = [](Cores cores, int worker_percent) {
    Profiled job{.cores = cores};
    for (int rank = 0; rank < 2; ++rank)
      job.Rank({{kWaitsForData, 61}, {kHeldUp, 39}}, worker_percent);
    return job;
  };
  EXPECT_EQ(
      starved({16, 4, 12}, 200).Verdict(),
      "the GPUs wait for data 61% of the time; the workers spend 100% of theirs at data.py:41 / "
      "12 cores are idle, so raise num_workers");
  EXPECT_THAT(starved({4, 4, 0}, 200).Verdict(), HasSubstr("no core is idle"));
  Profiled short_epochs = starved({16, 4, 12}, 10);
  EXPECT_THAT(short_epochs.Verdict(), HasSubstr("mostly idle"));
  short_epochs.ranks[0].new_workers = 8;
  EXPECT_THAT(short_epochs.Verdict(), HasSubstr("persistent_workers"));
}

TEST(Bottleneck, WhatTheGpusWorkHidesIsNoLoss) {
  Glance hidden = kLoadsItself;
  hidden.is_held_up = true;
  EXPECT_THAT(Profiled().Rank({{hidden, 70}, {kHeldUp, 30}}).Verdict(),
              HasSubstr("the GPU has work 100%"));
  EXPECT_THAT(Profiled().Rank({{kLoadsItself, 70}, {kHeldUp, 30}}).Verdict(),
              testing::AllOf(HasSubstr("data.py:41"), HasSubstr("so set num_workers")));
}

TEST(Bottleneck, AWaitIsFollowedToTheRankThatCausesIt) {
  for (const bool on_gpu : {true, false}) {
    const Glance& work = on_gpu ? kHeldUp : kInOperator;
    Profiled job{on_gpu};
    job.Rank({{work, 40}, {kHeldUp, 60}})
        .Rank({{work, 40}, {kSaves, 60}})
        .Rank({{work, 40}, {kHeldUp, 60}});
    EXPECT_THAT(job.Verdict(),
                HasSubstr("wait 60% of the time for rank 1, which spends 60% of it saving"));
  }
}

TEST(Bottleneck, NoRankIsNamedForALoaderThatIsAsSlowOnAll) {
  const auto verdict = [](int others_work) {
    return Profiled()
        .Rank({{kWaitsForData, 64}, {kHeldUp, 36}}, 200)
        .Rank({{kHeldUp, 100}}, others_work)
        .Verdict();
  };
  EXPECT_THAT(verdict(195), HasSubstr("the GPUs wait for data 64%"));
  EXPECT_THAT(verdict(60), HasSubstr("for rank 0"));
}

TEST(Bottleneck, ASlowGpuShowsOnlyByTheDelayThatIsKnown) {
  Profiled job;
  job.Rank({{kHeldUp, 100}}).Rank({{kHeldUp, 96}, {kInOwnCode, 4}});
  EXPECT_THAT(job.Verdict(), HasSubstr("includes collectives"));
  job.ranks[1].delay_share = 0.4;
  EXPECT_THAT(job.Verdict(), HasSubstr("wait 40% of the time for rank 1"));
}

TEST(Bottleneck, TooManyThreadsAreNamedOnlyIfTheyAreTheJobsAndNoLineExplainsMore) {
  const auto crowded = [](double used, const Glance& glance) {
    return Profiled{false, {2, used, 0}, 60}.Rank({{glance, 100}}).Verdict();
  };
  EXPECT_THAT(crowded(2, kInOperator), HasSubstr("more busy threads than its 2 cores"));
  EXPECT_THAT(crowded(0.8, kInOperator), HasSubstr("see what else runs"));
  EXPECT_THAT(crowded(2, kInOwnCode), HasSubstr("100% at train.py:30"));
}

TEST(Bottleneck, AForwardThatKeepsTheGilIsTheUsersOwnPython) {
  Glance glance{.frames = {kMetric, kModule, kLoop}, .time = 10ms, .ran = 10ms};
  EXPECT_EQ(OccupationOf(glance), Occupation::kCompute);
  glance.had_gil = true;
  EXPECT_EQ(OccupationOf(glance), Occupation::kPython);
}

TEST(Occupation, AFrameworkThatRemovesAnOlderCheckpointIsSaving) {
  const auto in = [](const std::string& file) {
    return OccupationOf({{{.file = file, .function = "remove_checkpoint"}, kLoop}});
  };
  EXPECT_EQ(in("/env/lib/python3.12/site-packages/lightning/torch_io.py"), Occupation::kSaving);
  EXPECT_EQ(in("/job/train.py"), Occupation::kPython);
}

}  // namespace
}  // namespace rankrun
