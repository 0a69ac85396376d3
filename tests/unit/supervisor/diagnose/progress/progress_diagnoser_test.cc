#include <gmock/gmock.h>

#include "supervisor/diagnose/failure/recognise.h"
#include "tests/support/node_driver.h"

namespace rankrun {
namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::IsEmpty;
using Lines = std::vector<std::string>;
using Change = std::function<void(NodeDriver& run, Duration age)>;

constexpr const char* kTimeout =
    "RuntimeError: Timed out waiting 10000ms for recv operation to complete";

// A step each second until `from`. Then rank 0 waits for rank 1, and at `until` both go on.
void TallyAWait(NodeDriver& run, Duration age, Duration from, Duration until = 24h,
                const std::string& group = "gloo:0:") {
  const bool stalls = age > from && age < until;
  const Duration still = stalls ? age - from : 0s;
  for (const int rank : {0, 1}) {
    PythonProcess& python = run.python(rank);
    if (python.failure) continue;
    python.group = {.stage = GroupState::Stage::kJoined, .joins = 1, .world_size = 2};
    if (!python.tallies) python.tallies.emplace();
    const bool waits = stalls && rank == 0;
    const int64_t entered = (age - still) / 1s + (waits ? 1 : 0);
    python.tallies->Add(Tally{.at = run.now,
                              .counts = {{group, 2, rank, entered, 1min, true}},
                              .still_for = still,
                              .blocked_for = still,
                              .stack = stalls ? python.stack.frames : std::vector<Frame>()});
    python.tallies->Add(RecorderStatus{.at = run.now, .moves = entered - (waits ? 1 : 0)});
    if (waits)
      python.tallies->NoteUnfinished(
          {{.name = "all_reduce", .group = group, .number = entered, .is_recorded = true}},
          run.now);
  }
}

// Rank 1 waits too, in another call.
void TallyAMismatch(NodeDriver& run, Duration age, Duration from) {
  TallyAWait(run, age, from);
  if (age > from)
    run.python(1).tallies.value().NoteUnfinished(
        {{.name = "barrier", .group = "gloo:0:", .number = from / 1s + 1, .is_recorded = true}},
        run.now);
}

TEST(ProgressDiagnoser, AHangIsDeclaredOnlyAfterTheTimeoutWithoutAnyProgress) {
  const auto prints_until = [](Duration end) {
    return [end](NodeDriver& run, Duration age) {
      run.node.rows[0].activity.NoteOutput(std::min(age, end) / 1ms, 0, run.now);
    };
  };
  const auto beats_until = [](Duration end) {
    return [end](NodeDriver& run, Duration age) {
      run.node.rows[0].heartbeat_at = run.now;
      run.node.rows[1].heartbeat_at = kStart + std::min(age, end);
    };
  };
  const std::tuple<const char*, Change, Lines> kCases[] = {
      {"idle", [](auto&, auto) {}, {"80 s: end: the job hung"}},
      {"one rank prints", prints_until(24h), {}},
      {"it stops printing", prints_until(100s), {"180 s: end: the job hung"}},
      {"all compute",
       [](NodeDriver& run, Duration age) {
         run.node.rows[0].sample.cpu = run.node.rows[1].sample.cpu = age;
       },
       {}},
      {"one builds, and the other waits for its lock",
       [](NodeDriver& run, Duration age) { run.node.rows[0].sample.cpu = age; },
       {}},
      {"a debugger's prompt for 200 s",
       [](NodeDriver& run, Duration age) {
         run.python(1).stack.frames[0].file =
             age <= 200s ? "/usr/lib/python3.12/pdb.py" : "/job/train.py";
       },
       {"280 s: end: the job hung"}},
      {"gdb", [](NodeDriver& run, auto) { run.node.rows[1].sample.state = 't'; }, {}},
      {"a pause",
       [](NodeDriver& run, Duration age) {
         if (age == 50s) run.Take(event::Resumed{30s});
       },
       {"130 s: end: the job hung"}},
      {"a suspended launcher",
       [](NodeDriver& run, Duration age) {
         if (age == 50s) run.now += 100s;
       },
       {"230 s: end: the job hung"}},
      {"a mismatch",
       [](NodeDriver& run, Duration age) { TallyAMismatch(run, age, 100s); },
       {"103 s: end: the job hung"}},
      {"quiet, with heartbeats", beats_until(24h), {}},
      {"one heartbeat ends", beats_until(100s), {"180 s: end: rank 1 (node, pid 101) hung"}},
      {"a preflight", [](NodeDriver& run, auto) { run.node.attempt.is_preflight = true; }, {}},
      {"a rank never calls",
       [](NodeDriver& run, Duration age) { TallyAWait(run, age, 100s); },
       {"180 s: end: rank 1 (node, pid 101) hung"}}};
  for (const auto& [name, change, wanted] : kCases) {
    NodeDriver run({.stall_warning = 0s, .hang_timeout = 80s});
    run.Run(10min, [&, &change = change](Duration age) { change(run, age); });
    EXPECT_THAT(run.Headlines(), ElementsAreArray(wanted)) << name;
  }
}

TEST(ProgressDiagnoser, OnlyAJobThatIsEndedAnywayIsSignalledForItsStacks) {
  NodeDriver run({.hang_timeout = 80s});
  run.python(1).stack = {101, {}, StackProblem::kNoAnswer};
  const auto signals = [&] {
    return std::ranges::count_if(run.RequestsOf<request::AskNodes>(),
                                 [](auto& ask) { return ask.question.is_ending; });
  };
  run.Run(79s);
  EXPECT_EQ(signals(), 0);
  run.Run(2s);
  EXPECT_EQ(signals(), 1);
  EXPECT_EQ(run.found.size(), 1U);
}

TEST(ProgressDiagnoser, ALongWaitGetsOneNoticeAndALineWhenItEnds) {
  const std::pair<Duration, Lines> kCases[] = {
      {59s, {}},
      {200s,
       {"70 s: rank 1 (node, pid 101) keeps its peers waiting",
        "210 s: went on after 3 min 21 s"}}};
  for (const auto& [lasts, wanted] : kCases) {
    NodeDriver run({});
    run.Run(10min, [&, lasts = lasts](Duration age) { TallyAWait(run, age, 10s, 10s + lasts); });
    EXPECT_THAT(run.Headlines(), ElementsAreArray(wanted));
  }
}

TEST(ProgressDiagnoser, AFailureInAWaitIsPutDownToTheAbsentRankOnlyIfItIsATimeout) {
  const std::tuple<const char*, const char*, Lines> kCases[] = {
      {kTimeout, "", {"20 s: end: rank 1 (node, pid 101) hung"}},
      {kTimeout, "KeyError: 'label'", {}},
      {"KeyError: 'label'", "", {}}};
  for (const auto& [of_waiter, of_peer, wanted] : kCases) {
    NodeDriver run({});
    run.Run(20s, [&](Duration age) { TallyAWait(run, age, 10s); });
    run.python(0).failure = {run.now, true, 1, of_waiter};
    if (*of_peer != '\0') run.python(1).failure = {run.now, true, 1, of_peer};
    run.Take(news::RankFailed{Recognise(of_waiter).is_timeout(), true, 1});
    EXPECT_THAT(run.Headlines(), ElementsAreArray(wanted)) << of_waiter << of_peer;
    EXPECT_FALSE(run.diagnosers.progress.hangs().AwaitsVerdict(run.node, run.now));
  }
}

TEST(ProgressDiagnoser, ANoticeComesLaterWhileTheAbsentRankWorks) {
  NodeDriver run({});
  run.Run(10min, [&](Duration age) {
    TallyAWait(run, age, 10s);
    run.node.rows[1].sample.cpu = age;
  });
  EXPECT_THAT(run.Headlines(),
              ElementsAre("310 s: rank 1 (node, pid 101) keeps its peers waiting"));
}

TEST(ProgressDiagnoser, NcclsTimeoutEndsTheAttemptOnceTheDumpsAreWritten) {
  const std::tuple<Duration, Duration, Lines> kCases[] = {
      {72s, 76s, {"76 s: end: rank 1 (node, pid 101) hung"}},
      {72s, 24h, {"92 s: end: rank 1 (node, pid 101) hung"}},
      {20s, 20s, {"70 s: end: rank 1 (node, pid 101) hung"}},
      {24h, 24h, {}}};
  for (const auto& [first, second, wanted] : kCases) {
    NodeDriver run({.stall_warning = 0s});
    run.Run(10min, [&, first = first, second = second](Duration age) {
      TallyAWait(run, age, 10s, 24h, "nccl:0:");
      run.node.rows[0].dump = age >= first ? "dump0" : "";
      run.node.rows[1].dump = age >= second ? "dump1" : "";
    });
    EXPECT_THAT(run.Headlines(), ElementsAreArray(wanted));
  }
}

TEST(ProgressDiagnoser, AnAbortIsATimeoutOnlyAfterThatLong) {
  for (const Duration waited : {20s, 60s}) {
    NodeDriver run({.stall_warning = 0s});
    run.Run(10s + waited, [&](Duration age) { TallyAWait(run, age, 10s, 24h, "nccl:0:"); });
    run.Take(news::RankFailed{.exit_code = 134});
    EXPECT_EQ(run.found.size(), waited == 60s ? 1U : 0U);
  }
}

TEST(ProgressDiagnoser, APauseIsSetAgainstPyTorchsTimeout) {
  NodeDriver run({});
  run.Take(news::Pausing{});
  run.Run(5s, [&](Duration age) { TallyAWait(run, age, 24h); });
  run.Take(news::Pausing{});
  run.Take(event::Resumed{59s});
  run.Take(event::Resumed{2min});
  EXPECT_THAT(run.Headlines(),
              ElementsAre(HasSubstr("resumed within 1 min"), HasSubstr("2 min has outlasted")));
  run.Run(2s, [&](Duration age) { TallyAWait(run, age, 5s); });
  run.Take(news::RankFailed{true, true, 1});
  EXPECT_EQ(run.Headlines().back(), "7 s: end: the job did not survive a pause");
}

TEST(ProgressDiagnoser, AStopTellsOfAWaitOnlyIfThatIsUnusual) {
  for (const Duration waited : {2s, 20s}) {
    NodeDriver run({});
    run.Run(10s + waited, [&](Duration age) { TallyAWait(run, age, 10s); });
    run.Take(event::StopRequested{SIGTERM});
    EXPECT_EQ(run.found.size(), waited == 20s ? 1U : 0U);
  }
}

TEST(ProgressDiagnoser, AStuckExitEndsAfterTheGraceUnlessItWorksAndMuchLaterIfItOnlyComputes) {
  const std::string notice =
      "10 s: rank 0 (node, pid 100) has raised an exception, and has not finished exiting";
  const std::string end =
      " s: end: rank 0 (node, pid 100) raised an exception, and could not finish exiting,";
  const struct {
    double cores;
    Bytes per_second;
    const char* file;
    Lines wanted;
  } kCases[] = {{0, 0, "train.py", {notice, "30" + end}},
                {1, 0, "train.py", {notice, "300" + end}},
                {0, kMiB, "train.py", {notice}},
                {0, 0, "/lib/pdb.py", {}}};
  for (const auto& one : kCases) {
    NodeDriver run({}, 1);
    run.python(0).failure = {run.now, true, 1, "KeyError"};
    run.python(0).stack.frames[0].file = one.file;
    run.Run(20min, [&](Duration age) {
      run.node.rows[0].sample.cpu = FromSeconds(one.cores * ToSeconds(age));
      run.node.rows[0].sample.transferred = one.per_second * (age / 1s);
    });
    EXPECT_THAT(run.Headlines(), ElementsAreArray(one.wanted));
  }
}

TEST(ProgressDiagnoser, HelpersAreWaitedForWhileTheyCopyAndNotWhileTheyLog) {
  const struct {
    const char* name;
    ProcessSample each_second;
    Duration works_for;
    std::optional<Duration> waited_for;
  } kCases[] = {{"idle", {}, 0s, {}},
                {"a logger", {.moved = 5 * kKiB}, 24h, {}},
                {"a monitor", {.read = 256 * kKiB}, 24h, {}},
                {"a copy", {.moved = kMiB}, 12s, 12s + 25s},
                {"a long copy", {.moved = 2 * kMiB}, 20min, 20min + 25s},
                {"an upload", {.sent = kMiB}, 12s, 12s + 25s},
                {"a checksum", {.read = kMiB}, 12s, 12s + 25s},
                {"a busy logger", {.moved = 50 * kKiB}, 24h, 630s},
                {"an endless flush", {.state = 'D'}, 0s, 600s}};
  for (const auto& one : kCases) {
    NodeDriver run({}, 1);
    run.node.attempt.is_lingering = true;
    run.Run(30min, [&](Duration age) {
      const ProcessSample& rate = one.each_second;
      const int64_t seconds = std::min(age, one.works_for) / 1s;
      run.node.rows[0].processes = {{7, "cp", rate.state, rate.read * seconds,
                                     kGiB + rate.moved * seconds,
                                     age < one.works_for ? rate.sent / 2 : 0}};
    });
    ASSERT_EQ(run.helpers_worked_at.has_value(), one.waited_for.has_value()) << one.name;
    EXPECT_NEAR(ToSeconds(run.helpers_worked_at.value_or(0s)),
                ToSeconds(one.waited_for.value_or(0s)), 3)
        << one.name;
  }
}

TEST(ProgressDiagnoser, OnlyARankThatRunsOnAloneIsNamed) {
  for (const int ranks : {2, 3}) {
    NodeDriver run({}, ranks);
    run.node.rows[0].is_running = false;
    run.Run(20min);
    ASSERT_EQ(run.found.size(), ranks == 2 ? 1U : 0U);
    for (const std::string& line : run.Headlines())
      EXPECT_THAT(line, HasSubstr("300 s: rank 1 (node, pid 101) is still running"));
  }
}

TEST(ProgressDiagnoser, RanksThatHaveNotReachedTheStoreAreNamedEverMoreSeldom) {
  const std::tuple<int, bool, std::vector<int64_t>> kCases[] = {
      {0, false, {}}, {1, true, {30, 120, 480}}, {2, true, {30, 120, 480}}, {2, false, {}}};
  for (const auto& [arrivals, some_wait, wanted] : kCases) {
    NodeDriver run({});
    run.node.store_arrivals = arrivals;
    run.node.has_clients_waiting_at_store = some_wait;
    run.node.rows[1].may_be_at_store = false;
    run.Run(10min);
    std::vector<int64_t> seconds;
    for (const auto& [at, text] : run.found) {
      seconds.push_back(at / 1s);
      EXPECT_THAT(text, HasSubstr("missing  rank 1 (node)"));
    }
    EXPECT_EQ(seconds, wanted) << arrivals;
  }
}

TEST(ProgressDiagnoser, AMistakeThatCannotMendIsToldWhileTheRanksWait) {
  const std::tuple<int, int, Lines> kCases[] = {
      {0, 29500, {"5 s: training has not started, as the process group does not form"}},
      {1, 7, {"40 s: training has not started, as the process group does not form"}},
      {1, 29500, {}}};
  for (const auto& [claimed, port, wanted] : kCases) {
    NodeDriver run({});
    run.python(0).group = {GroupState::Stage::kConnecting, run.now, 1, 0, 2, "node", 29500};
    run.python(1).group = {GroupState::Stage::kConnecting, run.now, 1, claimed, 2, "node", port};
    run.Run(10min);
    EXPECT_THAT(run.Headlines(), ElementsAreArray(wanted));
  }
}

TEST(ProgressDiagnoser, APortOfTheScriptsOwnIsServedOnceAndOnlyOnThisNode) {
  const std::tuple<int, bool, size_t> kCases[] = {
      {23777, true, 1}, {23777, false, 0}, {29500, true, 0}};
  for (const auto& [port, is_own, wanted] : kCases) {
    NodeDriver run({});
    GroupState& group = run.python(0).group = {
        GroupState::Stage::kDialling, run.now, 1, 0, 2, "node", port, true, true};
    group.address_is_own = is_own;
    run.Run(4s);
    EXPECT_EQ(run.RequestsOf<OwnPort>().size(), wanted);
  }
}

}  // namespace
}  // namespace rankrun
