#include <gmock/gmock.h>

#include <csignal>

#include "base/text.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/report/closing_block.h"
#include "tests/support/samples.h"

namespace rankrun {
namespace {

using testing::HasSubstr;

TEST(Explain, TheSurestFactExplainsAFailure) {
  using enum CauseKind;
  const ExitStatus failed{.code = 1};
  const ExitStatus killed{.signal = SIGKILL};
  const std::string in_init = "  File \"c10d.py\", line 1, in init_process_group\n";
  const std::string mid_batch =
      "  File \"a\", line 1, in _try_get_data\n  File \"b\", line 2, in "
      "rebuild_storage_fd\nEOFError";
  const GroupProblem absent{GroupProblem::Kind::kAbsentRanks, {}, {1}};
  const CudaOomScene full_gpu{.message = {.requested = 100 * kGiB, .capacity = 80 * kGiB}};
  const struct {
    ExitStatus status;
    FailureFacts facts;
    CauseKind kind;
    int exit_code;
    bool is_victim;
    const char* labels;
    const char* wanted;
  } kCases[] = {
      {{.code = 3}, {}, kExit, 3, false, "", "exited with status 3"},
      {killed, {}, kSignal, 137, false, "why", "rankrun did not send it"},
      {{.signal = SIGTERM}, {}, kSignal, 143, false, "", "was killed by SIGTERM"},
      {{.signal = SIGUSR1}, {}, kSignal, 138, false, "why", "no handler for SIGUSR1"},
      {killed,
       {.was_ended_by_rankrun = true, .oom_kill = OomKill()},
       kExit,
       1,
       false,
       "",
       "raised an exception"},
      {killed,
       {.oom_kill = OomKill()},
       kOom,
       137,
       false,
       "peak limit where try",
       "by the kernel's OOM killer"},
      {failed,
       {.oom_kill = {{.of_helper = true, .by_budget = true}}},
       kRssBudget,
       137,
       false,
       "peak limit where try",
       "killed by its cgroup"},
      {killed,
       {.dead_keeper = {{killed}}, .oom_kill = OomKill()},
       kSignal,
       137,
       false,
       "why",
       "its keeper"},
      {killed, {.timer = {{7, SIGKILL, "step"}}}, kSignal, 137, false, "why", "timer 'step'"},
      {{.signal = SIGBUS},
       {.shm = {{kGiB, kMiB}}},
       kSignal,
       135,
       false,
       "why try",
       "/dev/shm ran out of space"},
      {{.signal = SIGBUS}, {.shm = {{kGiB, kGiB}}}, kSignal, 135, false, "shm try", "truncated"},
      {failed, {.shm = {{kGiB, kMiB}}}, kExit, 1, false, "", "status 1"},
      {failed, {.write = {{FailedWrite::Error::kQuota}}}, kExit, 1, false, "why try", "disk quota"},
      {failed, {.write = FailedWrite()}, kExit, 1, false, "", "status 1"},
      {failed,
       {.dead_loader = {{7, {.signal = SIGSEGV}}}},
       kExit,
       1,
       false,
       "worker why",
       "native code crashed"},
      {failed, {mid_batch}, kExit, 1, false, "why", "did not hand over its batch"},
      {failed,
       {.traceback = mid_batch, .crashed_loader = {{0, 7, "Aborted"}}},
       kExit,
       1,
       false,
       "worker",
       "crashed with 'Aborted'"},
      {failed, {.gpu = full_gpu}, kExit, 1, false, "gpu why try", "larger than the whole GPU"},
      {failed,
       {"RuntimeError: Connection closed by peer"},
       kExit,
       1,
       true,
       "why",
       "it lost a peer"},
      {failed,
       {"ConnectionResetError: [Errno 104] Connection reset by peer"},
       kExit,
       1,
       false,
       "",
       "status 1"},
      {failed,
       {"RuntimeError: Operation timed out!"},
       kExit,
       1,
       true,
       "why",
       "timed out waiting for a peer"},
      {failed,
       {.traceback = in_init + "DistStoreError: wait timeout",
        .was_forming_group = true,
        .group = absent},
       kExit,
       1,
       true,
       "ranks why try",
       "rank 1 did not come"},
      {failed,
       {.traceback = in_init + "ValueError: no NCCL", .was_forming_group = true, .group = absent},
       kExit,
       1,
       false,
       "",
       "status 1"},
      {failed,
       {.traceback = "NCCL error: Connect to 172.17.0.1<4567> failed",
        .has_peers_on_other_nodes = true},
       kExit,
       1,
       false,
       "why try",
       "NCCL_SOCKET_IFNAME"},
      {failed,
       {.is_disk_stuck = true},
       kExit,
       1,
       false,
       "",
       "the disk with its logs does not answer"}};
  for (const auto& [status, facts, kind, exit_code, is_victim, labels, wanted] : kCases) {
    const Cause cause = Explain(ExitOf(IdOf(0), status, kStart, facts).facts);
    const Account account = AccountOf(cause);
    const std::string block = ClosingBlock(Headline(account), account, {});
    SCOPED_TRACE(block);
    std::vector<std::string> told;
    for (const Detail& detail : account.details) told.push_back(detail.label);
    EXPECT_EQ(std::tie(cause.kind, cause.exit_code, cause.blames_peer),
              std::tie(kind, exit_code, is_victim));
    EXPECT_EQ(Join(told, " "), labels);
    EXPECT_THAT(block, HasSubstr(wanted));
    // Other nodes tell it in the same words.
    const Account elsewhere = AccountOf(Decoded<Cause>(*Json::Parse(Encode(cause).Compact())));
    EXPECT_EQ(ClosingBlock(Headline(elsewhere), elsewhere, {}), block);
  }
}

TEST(Explain, AGpuThatRanOutHasOneCauseOnlyIfTheOthersAreRuledOut) {
  using enum CudaOom::Kind;
  const VramCurve climbing{.trend = {{5s, kGiB, {.own = 5 * kGiB}}}};
  const std::tuple<std::optional<Duration>, VramCurve, CudaOom::Kind> kCases[] = {
      {std::nullopt, {}, kNeverFitted},
      {5s, {}, kTooSoonToTell},
      {30s, {}, kNeverFittedOrPeak},
      {1h, {}, kPeak},
      {std::nullopt, climbing, kLeakOrLoading},
      {1h, climbing, kLeakOrPeak},
      {1h, {.leak = {{*climbing.trend}}}, kLeak}};
  for (const auto& [trained_for, curve, wanted] : kCases) {
    const CudaOomScene scene{
        {.requested = kGiB, .capacity = 8 * kGiB, .free = kMiB}, {}, curve, trained_for};
    EXPECT_EQ(Explain({.gpu = scene}).Find<CudaOom>()->kind, wanted);
  }
}

}  // namespace
}  // namespace rankrun
