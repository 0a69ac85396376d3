#include <gmock/gmock.h>

#include "tests/support/node_driver.h"

namespace rankrun {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using enum FileEvent::Kind;
using enum GateAnswer;

// One rank, whose saves are the job's.
struct SavingNode : NodeDriver {
  SavingNode() : NodeDriver({.checkpoint_folder = "out"}, 1) {
    node.rows[0].startup.uses_torch = true;
  }

  static FileEvent EventOf(FileEvent::Kind kind, const std::string& path, Bytes size = 0) {
    return {
        kind, path, size, 100, 100, 0, false, kind == kOpened, 3, std::hash<std::string>()(path)};
  }
  void Do(FileEvent::Kind kind, const std::string& path = "", Bytes size = 0) {
    diagnosers.saves.Note(EventOf(kind, path, size), node.attempt, now);
    Wait(100ms);
  }
  GateAnswer Ask(const std::string& path, Duration waited = 0s) {
    return diagnosers.saves.Answer(EventOf(kOpened, path), waited, false, node.attempt, now);
  }
  void Wait(Duration time) {
    now += time;
    Take(news::Tick{});
    if (saves.saves.count > 0) node.plan.saves = saves.saves;
    node.plan.save_progress = saves.progress;
    Take(news::Tick{});
  }
  void Train(int steps) {
    for (int step = 0; step < steps; ++step, Wait(1s)) Do(kStep);
  }
  void Save() {
    Do(kOpened, "last.pt");
    Do(kClosed, "last.pt", kGiB);
    Train(20);
  }
  void Restart() {
    Take(news::AttemptEnded{});
    saves = {};
    node.plan.save_progress = {};
    Take(news::AttemptBegan{});
  }
};

TEST(SaveDiagnoser, AStopWaitsForASaveInProgressAndLetsNoneBegin) {
  for (const bool is_saving : {false, true}) {
    SavingNode run;
    run.Train(5);
    run.Save();
    if (is_saving) run.Do(kOpened, "last.pt");
    run.node.attempt.is_stopping = run.node.attempt.is_stop_held = true;
    run.Wait(100ms);
    run.Wait(100ms);
    EXPECT_EQ(run.saves.may_stop, !is_saving);
    if (is_saving) run.Do(kClosed, "last.pt", kGiB);
    run.Wait(5s);
    run.Wait(100ms);
    EXPECT_TRUE(run.saves.may_stop);

    EXPECT_EQ(run.Ask("last.pt"), kHold);
    EXPECT_EQ(run.Ask("train.log"), kGoOn);
    // One that the stop signal asks for may begin.
    run.node.attempt.is_stop_held = false;
    run.Wait(100ms);
    run.Wait(1s);
    EXPECT_EQ(run.Ask("last.pt"), kGoOn);
    run.Take(news::AttemptEnded{});
    EXPECT_EQ(run.saves.saves.count, is_saving ? 2 : 1);
  }
}

TEST(SaveDiagnoser, OnlyARestartThatHasReadItsSaveMayWriteOverIt) {
  for (const bool resumes : {true, false}) {
    SavingNode run;
    run.Train(5);
    run.Save();
    run.Restart();
    if (resumes) run.Do(kRead, "last.pt", kGiB);
    run.Train(30);
    EXPECT_EQ(run.node.gets_further, resumes);
    EXPECT_EQ(run.Ask("last.pt"), resumes ? kGoOn : kWait);
    EXPECT_EQ(run.Ask("last.pt", 3s), resumes ? kGoOn : kHold);
    run.Wait(1s);
    if (resumes) {
      EXPECT_THAT(run.found, IsEmpty());
    } else {
      EXPECT_THAT(run.Headlines(),
                  ElementsAre(HasSubstr("has not read out/last.pt since it was restarted"),
                              HasSubstr("forbid: the job has not resumed")));
    }
  }
}

}  // namespace
}  // namespace rankrun
