#include <gmock/gmock.h>

#include <csignal>

#include "supervisor/diagnose/failure/first_failure.h"
#include "supervisor/observe/rank_table.h"

namespace rankrun {
namespace {

constexpr Instant kAt = Instant() + 1h;
const GroupState kAsRank0{.joins = 1, .rank = 0, .world_size = 2};

PythonProcesses Numbered(const std::vector<PythonProcess>& list) {
  PythonProcesses processes;
  for (PythonProcess process : list) {
    process.pid = static_cast<pid_t>(process.number = std::ssize(processes) + 1);
    processes[process.number] = process;
  }
  return processes;
}

PythonProcess ChildWith(int local_rank) {
  return {.parent = 1, .variables = {.local_rank = local_rank}};
}

NodeSnapshot CommandWith(const std::vector<PythonProcess>& list, Instant now = kAt) {
  NodeSnapshot node{.pythons = Numbered(list), .attempt = {.is_over = false}};
  UpdateRanks({{{.pid = 1, .is_command = true}}}, FindInnerRanks(node.pythons), {}, now, node);
  return node;
}

FailureFacts FactsOf(const std::vector<PythonProcess>& list, Duration ended_after = 0s,
                     ExitStatus status = {.code = 1}) {
  return FactsFromAgents(CommandWith(list), {0, status, kAt + ended_after}, {});
}

TEST(RankTable, ACommandIsItsOwnRankAgainOnceItsRanksAreLongGone) {
  PythonProcess ended = ChildWith(1);
  ended.ended_at = kAt;
  const struct {
    std::vector<PythonProcess> processes;
    Duration later;
    std::vector<pid_t> wanted;
  } kCases[] = {{{{}}, 0s, {1}},
                {{{}, ChildWith(0), ended}, 1h, {2, 3}},
                {{{}, ended}, 4s, {2}},
                {{{}, ended}, 6s, {1}}};
  for (const auto& [processes, later, wanted] : kCases) {
    const NodeSnapshot node = CommandWith(processes, kAt + later);
    std::vector<pid_t> pids;
    for (const Rank& rank : node.ranks()) pids.push_back(rank.id.pid);
    EXPECT_EQ(pids, wanted);
    EXPECT_EQ(node.trees().size(), 1U);
  }
}

TEST(RankTable, TheTracebackIsThatOfThePythonWhichTheCommandFailedBy) {
  const auto raised = [](const char* text, Duration at = 0s) {
    return PythonProcess{.failure = {{kAt + at, true, 1, text}}, .ended_at = kAt + at};
  };
  const PythonProcess finished{
      .parent = 1, .variables = {.local_rank = 1}, .has_finished = true, .ended_at = kAt - 1s};
  const struct {
    const char* name;
    std::vector<PythonProcess> processes;
    Duration ended_after;
    ExitStatus status;
    const char* wanted;
  } kCases[] = {
      {"a later Python passes", {{}, raised("first"), {.ended_at = kAt + 1s}}, 1s, {1}, "first"},
      {"a later Python fails", {{}, raised("first"), raised("second", 1s)}, 1s, {1}, "second"},
      {"a wrapper goes on for long", {{}, raised("tolerated")}, 2min, {7}, ""},
      {"a wrapper is stopped", {{}, raised("tolerated")}, 1s, {.signal = SIGTERM}, ""},
      {"it fails after its ranks", {raised("merging"), finished}, 1s, {1}, "merging"}};
  for (const auto& [name, processes, ended_after, status, wanted] : kCases) {
    const FailureFacts facts = FactsOf(processes, ended_after, status);
    EXPECT_EQ(facts.traceback, wanted) << name;
    EXPECT_TRUE(facts.id.is_command) << name;
  }
}

TEST(InnerRanks, AreThoseThatWereGivenARankAndNotTheirLaunchersOrHelpers) {
  const RankVariables of_rank0{0, 0};
  const struct {
    const char* name;
    std::vector<PythonProcess> processes;
    std::vector<pid_t> wanted;
  } kCases[] = {
      {"a plain rank", {{.group = kAsRank0}}, {}},
      {"accelerate", {{}, ChildWith(0), ChildWith(1)}, {2, 3}},
      {"Lightning", {{.group = kAsRank0}, ChildWith(1)}, {1, 2}},
      {"a helper that inherits",
       {{}, ChildWith(0), {.parent = 2, .inherited = of_rank0, .variables = of_rank0}},
       {2}},
      {"a rank's own mp.spawn", {{.group = kAsRank0}, {.parent = 1, .spawn_index = 1}}, {}},
      {"a wrapper", {{}, ChildWith(0), {.parent = 2, .group = kAsRank0}}, {3}},
      {"a single trainer", {{}, {.parent = 1, .has_steps = true}}, {2}},
      {"a trainer's evaluator", {{.has_steps = true}, {.parent = 1, .has_steps = true}}, {}},
      {"a sweep", {{}, {.parent = 1, .has_steps = true}, {.parent = 1, .has_steps = true}}, {}},
      {"a finished trial",
       {{}, {.parent = 1, .has_steps = true, .has_finished = true, .ended_at = kAt}},
       {}},
      {"a restart",
       {{}, {.parent = 1, .variables = of_rank0, .ended_at = kAt}, ChildWith(0)},
       {3}}};
  for (const auto& [name, processes, wanted] : kCases) {
    std::vector<pid_t> pids;
    for (const InnerRank& rank : FindInnerRanks(Numbered(processes)))
      pids.push_back(static_cast<pid_t>(rank.python));
    EXPECT_EQ(pids, wanted) << name;
  }
}

TEST(InnerRanks, TheCauseIsTheFirstFailureThatIsNoVictims) {
  const auto raises = [](int rank, Duration at, const char* text) {
    PythonProcess process = ChildWith(rank);
    process.failure = {kAt + at, true, 1, text};
    return process;
  };
  const auto dies = [](int rank, Duration at, std::optional<ExitStatus> status) {
    PythonProcess process = ChildWith(rank);
    process.ended_at = kAt + at;
    process.status = status;
    return process;
  };
  const char* lost = "RuntimeError: Connection closed by peer";
  const struct {
    PythonProcess first, second;
    int wanted;
  } kCases[] = {{raises(0, 0s, lost), raises(1, 1s, "KeyError"), 1},
                {raises(0, 1s, "OSError"), raises(1, 0s, "KeyError"), 1},
                {raises(0, 0s, lost), dies(1, 5ms, std::nullopt), 1},
                {raises(0, 0s, lost), dies(1, 5ms, {{.signal = 15}}), 0},
                {raises(0, 0s, "KeyError"), dies(1, 5s, {{.signal = 9}}), 0}};
  for (const auto& [first, second, wanted] : kCases) {
    EXPECT_EQ(FactsOf({{}, first, second}, 6s).id.rank, wanted);
  }
}

TEST(InnerRanks, AWorkerThatCrashesMidBatchIsFoundWithoutItsPid) {
  const auto is_named = [](const std::string& error, int slot, Duration ago) {
    const std::string traceback =
        "  File \"dataloader.py\", line 1, in _try_get_data\n"
        "  File \"reductions.py\", line 2, in rebuild_storage_fd\n";
    NodeSnapshot node =
        CommandWith({{.failure = {{kAt, true, 1, traceback + error}}},
                     {.parent = 1, .loader_index = 0, .crash = "Fatal", .ended_at = kAt - ago}});
    node.pythons.at(2).slot = slot;
    return FactsFromAgents(node, {0, {.code = 1}, kAt}, {}).crashed_loader.has_value();
  };
  EXPECT_TRUE(is_named("ConnectionResetError: [Errno 104] Connection reset by peer", 0, 0s));
  EXPECT_TRUE(is_named("EOFError", 0, -1s));
  EXPECT_FALSE(is_named("EOFError", 1, 0s));
  EXPECT_FALSE(is_named("EOFError", 0, 1h));
  EXPECT_FALSE(is_named("RuntimeError: received 0 items of ancdata", 0, 0s));
}

}  // namespace
}  // namespace rankrun
