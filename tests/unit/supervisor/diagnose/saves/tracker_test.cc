#include "supervisor/diagnose/saves/tracker.h"

#include <gmock/gmock.h>

#include "base/text.h"

namespace rankrun {
namespace {

using enum FileEvent::Kind;
using testing::ElementsAre;

constexpr pid_t kRank0 = 10, kRank1 = 11, kThread = 100;

// Two ranks, of which the first saves unless another thread is named.
struct SavingJob {
  SavingJob() { Start(); }

  void Start() {
    tracker.BeginAttempt();
    dead.clear();
  }
  void Restart(const std::string& reads = "") {
    End();
    tracker.ledger().NoteJobSave(saves().main_file);
    Start();
    Send({kRead, reads, kMiB});
  }
  void Wait(Duration time) {
    Writers writers = tracker.Watched();
    for (auto& [writer, has_ended] : writers.have_ended) has_ended = dead.contains(writer.second);
    tracker.Review(writers, true, dead.contains(kRank0), now += time);
  }
  void Train(int steps = 20, Duration each = 1s) {
    for (int step = 0; step < steps; ++step) {
      for (const pid_t rank : {kRank0, kRank1}) Send({kStep}, rank);
      Wait(each);
    }
  }
  void Send(FileEvent event, pid_t thread = kRank0) {
    event.pid = event.owner = thread == kRank1 ? kRank1 : kRank0;
    event.thread = thread;
    event.is_background = thread == kThread;
    tracker.Add(event, now);
  }
  void Open(const std::string& path, pid_t thread = kRank0) {
    Send({.kind = kOpened, .path = path, .inode = ++inode}, thread);
  }
  void Write(const std::string& path, Bytes size = kMiB, pid_t thread = kRank0) {
    Open(path, thread);
    Send({.kind = kClosed, .size = size, .inode = inode}, thread);
    Wait(1ms);
  }
  void TrainAndSave(const std::string& path) {
    Train();
    Write(path);
    Train();
  }
  void End() { tracker.EndAttempt(false, now); }
  bool Forbids(const std::string& path, bool is_damaged = false) const {
    return tracker.Forbids({.kind = kOpened, .path = path, .replaces = true}, is_damaged);
  }
  const Saves& saves() const { return tracker.saves(); }

  SaveTracker tracker;
  Instant now = Instant() + 1h;
  std::set<pid_t> dead;
  uint64_t inode = 0;
};

TEST(Saves, AreToldApartHoweverFastTheStepsAre) {
  SavingJob job;
  for (const std::string step : {"20", "40", "60"}) {
    job.Train(3, 1ms);
    job.Write("step_" + step + "/model.pt");
    if (step != "60") job.Write("step_" + step + "/optimizer.pt");
  }
  EXPECT_TRUE(job.tracker.HoldsStop(job.now + 5s));
  job.End();
  EXPECT_EQ(job.saves().count, 2);
  EXPECT_EQ(job.saves().name, "step_40");
  EXPECT_THAT(job.saves().torn, ElementsAre("step_60/model.pt"));
}

TEST(Saves, AFileWhoseWriterDiedIsTornHoweverLongItsPeersLive) {
  SavingJob job;
  job.TrainAndSave("step_20.pt");
  job.Open("step_40.pt");
  job.dead = {kRank0};
  job.Wait(1h);
  EXPECT_FALSE(job.tracker.HoldsStop(job.now));
  job.End();
  EXPECT_EQ(job.saves().name, "step_20.pt");
  EXPECT_THAT(job.saves().torn, ElementsAre("step_40.pt"));
}

TEST(Saves, OneThatAnExceptionClosedEarlyIsTornAndHasReplacedTheLast) {
  SavingJob job;
  job.TrainAndSave("last.pt");
  job.Write("last.pt", kMiB * 98 / 100);
  job.End();
  EXPECT_THAT(job.saves().torn, ElementsAre("last.pt"));
  EXPECT_TRUE(job.saves().has_overwritten);
}

TEST(Saves, OneWithoutANewBestIsWholeThoughNoStepFollows) {
  SavingJob job;
  job.Train();
  job.Write("last.pt");
  job.Write("best.pt");
  job.Train();
  job.Write("last.pt");
  job.End();
  EXPECT_TRUE(job.saves().torn.empty() && job.saves().count == 2);
}

TEST(Saves, WithOtherRanksASmallerShardIsWhole) {
  SavingJob job;
  job.TrainAndSave("step1/shard.pt");
  job.End();
  job.tracker.BeginAttempt(true);
  job.Train();
  job.Write("step2/shard.pt", kMiB * 2 / 3);
  job.Train();
  EXPECT_EQ(job.saves().name, "step2/shard.pt");
}

TEST(Saves, AFirstOneThatNoStepFollowsIsNeitherWholeNorTorn) {
  SavingJob job;
  job.Train();
  job.Write("last.pt");
  job.Wait(1h);
  job.End();
  EXPECT_EQ(std::tuple(job.saves().count, job.saves().torn.size(), job.saves().unsure),
            std::tuple(0, 0, "last.pt"));
}

TEST(Saves, AFirstShardIsNoSaveOnceAnotherRankHasFailed) {
  SaveTracker tracker;
  const Instant now = Instant() + 1h;
  tracker.Add({kAdded, "step_15/rank0.pt", kMiB}, now);
  tracker.Review({}, false, true, now + 1min);
  EXPECT_EQ(tracker.saves().count, 0);
}

TEST(Saves, OneInTheBackgroundIsWholeWithItsCommitFile) {
  SavingJob job;
  for (const int number : {1, 2, 3}) {
    job.dead.clear();
    job.Train();
    job.Write(fmt::format("iter_{}00.pt", number), kMiB, kThread);
    job.Train();
    EXPECT_EQ(job.saves().count, number - 1);
    job.Write("latest.txt", 3, kThread);
    if (number == 1) job.dead = {kThread};
    job.Train(number == 1 ? 4 : 1);
    EXPECT_EQ(job.saves().count, number);
  }
}

TEST(Saves, ACommitFileThatCameLateOnceIsWaitedFor) {
  SavingJob job;
  job.TrainAndSave("iter_100.pt");
  job.Write("latest", 3);
  job.Train(100);
  job.TrainAndSave("iter_200.pt");
  EXPECT_EQ(job.saves().count, 1);
  job.Write("latest", 3);
  job.Train(1);
  EXPECT_EQ(job.saves().count, 2);
}

TEST(Saves, MicrobatchesOfOneRankSayNothingOfAnother) {
  SavingJob job;
  job.Train();
  job.Write("100/rank0.pt");
  for (int microbatch = 0; microbatch < 16; ++microbatch) job.Send({kStep});
  job.Wait(1min);
  EXPECT_EQ(job.saves().count, 0);
  job.Write("100/rank1.pt", kMiB, kRank1);
  job.Train();
  EXPECT_EQ(std::pair(job.saves().count, job.saves().name), std::pair(1, std::string("100")));
}

TEST(Saves, APeerThatRunsAheadDoesNotSplitOne) {
  SavingJob job;
  job.Train();
  job.Write("model.pt");
  job.Send({kStep}, kRank1);
  job.Write("optimizer.pt");
  EXPECT_EQ(job.saves().count, 0);
  job.Train();
  EXPECT_EQ(std::pair(job.saves().count, job.saves().bytes), std::pair(1, 2 * kMiB));
}

TEST(Saves, BestAndStatusFilesDoNotHoldTheNextOneUp) {
  SavingJob job;
  job.Train();
  job.Write("best.pt");
  for (const int number : {1, 2, 3}) {
    job.Write("last.pt");
    for (int step = 0; step < 8; ++step) {
      job.Train(1);
      job.Write("status.json", 50);
      EXPECT_TRUE(number == 1 || job.saves().count == number);
    }
  }
}

TEST(Saves, AStopWaitsAfterAnEarlierRunsCheckpointIsRemoved) {
  SavingJob job;
  job.Train();
  job.Send({kRemoved, "last.pt"});
  job.Send({kStep}, kRank1);
  EXPECT_TRUE(job.tracker.HoldsStop(job.now + 1s));
  job.Train(1, 1ms);
  EXPECT_FALSE(job.tracker.HoldsStop(job.now));
}

TEST(Saves, AreCountedThoughStepsAreNoLongerSeen) {
  SavingJob job;
  job.Train(3);
  for (const char* name : {"step_100.pt", "step_200.pt", "step_300.pt"}) {
    job.Wait(1min);
    job.Write(name);
  }
  EXPECT_EQ(job.saves().name, "step_200.pt");
}

TEST(Saves, ATemporaryNameIsNeverWhole) {
  SavingJob job;
  job.Train();
  job.Write("last.tmp");
  job.Train();
  EXPECT_EQ(job.saves().count, 0);
  job.Send({.kind = kMoved, .path = "last.pt", .from = "last.tmp"});
  job.dead = {kThread};
  job.Train(70);
  EXPECT_EQ(job.saves().name, "last.pt");
}

TEST(Saves, SmallerOutputAndTablesAreNone) {
  SavingJob job;
  job.TrainAndSave("predictions.json");
  EXPECT_EQ(job.saves().count, 0);
  job.TrainAndSave("last.pt");
  job.Write("predictions_25.pt", kMiB / 4);
  job.Train();
  EXPECT_EQ(std::pair(job.saves().count, job.saves().name), std::pair(1, std::string("last.pt")));
}

TEST(Saves, StayTheLastWhateverWasOnceWrittenBesideThem) {
  for (const char* other : {"model_best.pt", "val_embeddings.pt"}) {
    SavingJob job;
    job.Train();
    job.Write("last.pt");
    if (Contains(other, "val")) job.Train();
    job.Write(other, Contains(other, "val") ? 3 * kMiB : kMiB + 164);
    job.TrainAndSave("last.pt");
    EXPECT_EQ(job.saves().name, "last.pt");
    job.Restart();
    EXPECT_TRUE(job.Forbids("last.pt"));
  }
}

TEST(Resuming, WhatTheJobPassesOverIsNoCheckpoint) {
  SavingJob job;
  job.TrainAndSave("model.pt");
  job.TrainAndSave("predictions_25.pt");
  job.Restart("model.pt");
  EXPECT_EQ(job.tracker.ledger().resumption(), Resumption::kFromOtherKind);
  job.TrainAndSave("predictions_50.pt");
  EXPECT_EQ(job.saves().count, 0);
  job.TrainAndSave("model.pt");
  EXPECT_EQ(job.saves().count, 1);
}

TEST(Resuming, OnlyASaveOfThisRunCounts) {
  for (const std::string read : {"", "config.json", "pretrained.pt", "model.pt"}) {
    SavingJob job;
    job.Train();
    job.Write("config.json", 99);
    job.Write("model.pt");
    job.Train();
    EXPECT_FALSE(job.Forbids("model.pt"));
    job.Restart(read);
    EXPECT_EQ(job.Forbids("model.pt"), read != "model.pt");
    EXPECT_FALSE(job.Forbids("config.json") || job.Forbids("other.pt"));
  }
}

TEST(Resuming, TheRestOfADamagedSaveMayGoButNotTheBestModel) {
  SavingJob job;
  job.Train();
  for (const char* part : {"model.pt", "optimizer.pt", "best.pt"}) job.Write(part);
  job.Train();
  job.Open("model.pt");
  job.Restart();
  EXPECT_FALSE(job.Forbids("model.pt", true) || job.Forbids("optimizer.pt", true));
  EXPECT_TRUE(job.Forbids("best.pt", true));
}

TEST(Resuming, AJobThatGoesBackIsNoticedAtOnce) {
  for (const std::string read : {"step_900.pt", "step_1000.pt"}) {
    SavingJob job;
    job.TrainAndSave("step_900.pt");
    job.TrainAndSave("step_1000.pt");
    job.Restart(read);
    job.TrainAndSave(read == "step_900.pt" ? "step_1000.pt" : "step_900.pt");
    EXPECT_EQ(job.tracker.ledger().resumption(), Resumption::kBehind);
  }
}

TEST(Resuming, SlotsThatTakeTurnsAreNoSignOfGoingBack) {
  SavingJob job;
  job.TrainAndSave("slot_1.pt");
  job.TrainAndSave("slot_2.pt");
  job.Restart("slot_2.pt");
  job.TrainAndSave("slot_1.pt");
  EXPECT_EQ(job.tracker.ledger().resumption(), Resumption::kFromLast);
}

}  // namespace
}  // namespace rankrun
