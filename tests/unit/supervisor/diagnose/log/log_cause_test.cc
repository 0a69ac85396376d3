#include <gmock/gmock.h>

#include <csignal>

#include "base/result.h"
#include "base/text.h"
#include "supervisor/diagnose/log/last_run.h"
#include "supervisor/diagnose/log/log_cause.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {
namespace {

using testing::ContainsRegex;

std::string Prefixed(const std::string& prefix, const std::string& text) {
  return prefix + ReplaceAll(text.substr(0, text.size() - 1), "\n", "\n" + prefix) + "\n";
}

std::string Raise(const std::string& error, const std::string& outermost = "<module>") {
  return "Traceback (most recent call last):\n  File \"train.py\", line 9, in " + outermost +
         "\n    main()\n  File \"train.py\", line 4, in main\n    step()\n" + error + "\n";
}

std::string RaiseOn(int rank, const std::string& error) {
  return Prefixed(fmt::format("[rank{}]: ", rank), Raise(error));
}

std::string TimeOut(int rank, const char* call = "ALLREDUCE") {
  return fmt::format(
      "[rank{0}]:[E101 ProcessGroupNCCL.cpp:683] [Rank {0}] Watchdog caught collective operation "
      "timeout: "
      "WorkNCCL(SeqNum=98, OpType={1}, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600017 "
      "milliseconds\n",
      rank, call);
}

// As torchrun ends, after it has stopped `others` ranks.
std::string Torchrun(int rank, int local_rank, int code, int others = 1, bool has_summary = true) {
  std::string text;
  for (int other = 0; other < others; ++other)
    text += fmt::format(
        "W0101 06:39:48.098000 {} api.py:908] Sending process {} closing signal SIGTERM\n",
        3 + rank - local_rank, 900 + 10 * rank + other);
  text += fmt::format(
      "E0101 06:39:48.227000 {} api.py:984] failed (exitcode: {}) local_rank: {} (pid: {}) of "
      "binary: python\n",
      3 + rank - local_rank, code, local_rank, 100 + rank);
  if (!has_summary) return text;
  return text +
         "Traceback (most recent call last):\n  File \"/env/bin/torchrun\", line 8, in <module>\n"
         "  File \"/env/site-packages/torch/distributed/run.py\", line 9, in main\n"
         "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\n" +
         fmt::format(
             "Root Cause (first observed failure):\n[0]:\n  host      : node{}\n  rank      : {} "
             "(local_rank: {})\n"
             "  exitcode  : {} (pid: {})\n  error_file: <N/A>\n=====\n",
             rank - local_rank, rank, local_rank, code, 100 + rank);
}

std::string Training(int steps = 30) {
  std::string text;
  for (int step = 0; step < steps; ++step) text += fmt::format("step {} loss 0.5\n", step);
  return text;
}

// The block, which begins with "earlier " if a run before the last has failed.
std::string Explained(const std::string& text, size_t piece = SIZE_MAX) {
  LogReader reader;
  for (size_t at = 0; at < text.size(); at += std::min(piece, text.size()))
    reader.Add(text.substr(at, piece));
  ReadLog log = reader.Finish();
  SettleLastRun(log);
  const std::optional<Cause> cause = ExplainLog(log.last);
  const Account account = AccountOf(cause.value_or(Cause()));
  return (log.earlier_failures > 0 ? "earlier " : "") +
         (cause ? ClosingBlock(Headline(account), account, {}) : "none");
}

constexpr const char* kGreeting =
    "W0101 06:39:40.1 3 run.py:803] Setting OMP_NUM_THREADS environment variable for each "
    "process\n";
constexpr const char* kPeerGone =
    "RuntimeError: [gloo/pair.cc:534] Connection closed by peer [10.0.0.2]:7";
constexpr const char* kNoRoom =
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.";
constexpr const char* kBadIndex =
    "a.cu:1: f: block: [9,0,0], thread: [3,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n";
constexpr const char* kOutOfTime =
    "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2025-04-01T07:45:48 DUE TO TIME LIMIT "
    "***\n";

void ExpectEach(const std::vector<std::pair<std::string, const char*>>& cases) {
  for (const auto& [log, wanted] : cases) EXPECT_THAT(Explained(log), ContainsRegex(wanted)) << log;
}

TEST(ExplainLog, FindsTheCauseAmongItsVictims) {
  ExpectEach({
      {RaiseOn(0, kPeerGone) + RaiseOn(1, "KeyError: 'x'") + Torchrun(0, 0, 1),
       "^rank 1 raised.*rank 0 failed only.*line     12: KeyError"},
      {TimeOut(1) + RaiseOn(0, kNoRoom) + Torchrun(1, 1, -6), "^rank 0 ran out of GPU memory"},
      {Raise(kNoRoom) + TimeOut(1) + Torchrun(1, 1, -6), "^rank 0 ran out of GPU memory"},
      {RaiseOn(0, kPeerGone) + Torchrun(0, 0, 1) + Torchrun(3, 1, -9),
       "^rank 3 \\(node2, pid 103\\) was killed by SIGKILL.*cannot tell"},
      {TimeOut(1) + RaiseOn(1, "RuntimeError: CUDA error: device-side assert triggered") +
           Torchrun(1, 1, -6),
       "^rank 0 hung"},
      {kBadIndex + RaiseOn(1, "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED") +
           Torchrun(1, 1, 1),
       "^rank 1 .* hit a device-side assert.*line     1: a.cu"},
      {RaiseOn(0, "KeyError: 'x'") + RaiseOn(1, "KeyError: 'x'") + Torchrun(0, 0, 1),
       "all 2 ranks failed with this same"},
      {RaiseOn(0, "KeyError: 'x'") + Training(1) + kOutOfTime, "^rank 0 raised"},
  });
}

TEST(ExplainLog, NamesARankOnlyIfTheLogShowsIt) {
  ExpectEach({
      {Raise("KeyError: 'x'") + Torchrun(1, 1, 1), "^rank 1 "},
      {Raise("KeyError: 'x'") + Raise(kPeerGone) + Torchrun(0, 0, 1),
       "^the job raised.*does not say which rank.*KeyError"},
      {Prefixed("[default1]:", Raise("KeyError: 'x'")) + Prefixed("[default0]:", Raise(kPeerGone)) +
           Torchrun(0, 0, 1),
       "^rank 1 raised"},
      {TimeOut(0) + TimeOut(2) + Torchrun(0, 0, -6, 2), "^rank 1 hung"},
      {TimeOut(0) + Torchrun(0, 0, -6, 2), "^the job hung.*ranks 1-2 reported no such wait"},
      {TimeOut(1), "^the job hung.*cannot tell which rank"},
      {TimeOut(0) + TimeOut(1) + Torchrun(0, 0, -6), "^the job hung.*all ranks waited"},
      {TimeOut(0) + TimeOut(1, "BROADCAST") + Torchrun(0, 0, -6), "^the job hung.*different calls"},
      {RaiseOn(2, kPeerGone) + Torchrun(2, 0, 1), "probably a victim.*other nodes' logs"},
  });
}

TEST(ExplainLog, ReadsEachLaunchersVerdict) {
  const std::string oom_kill = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n";
  ExpectEach({
      {"[2024-05-16 09:52:43,671] [ERROR] [launch.py:321] ['python', '--local_rank=4'] exits with "
       "return code = -9\n",
       "^the job was killed by SIGKILL"},
      {"[rank: 1] Child process with PID 4 terminated with code -11. Forcefully "
       "terminating\nKilled\n",
       "^rank 1 \\(pid 4\\) was killed by SIGSEGV"},
      {TimeOut(1) + "[rank: 1] Child process with PID 4 terminated with code -6.\nsrun: error: n1: "
                    "task 0: Killed\n",
       "hung"},
      {Raise("torch.multiprocessing.spawn.ProcessExitedException: process 2 terminated with signal "
             "SIGSEGV"),
       "^rank 2 was killed by SIGSEGV"},
      {Raise("torch.multiprocessing.spawn.ProcessRaisedException: ") +
           "\n-- Process 1 terminated with the following error:\n" +
           Raise("KeyError: 'x'", "_wrap"),
       "^rank 1 raised.*KeyError"},
      {"Traceback (most recent call last):\n  File \"/e/accelerate/commands/launch.py\", line 7, "
       "in simple_launcher\n"
       "subprocess.CalledProcessError: Command '['python', 't.py']' died with <Signals.SIGKILL: "
       "9>.\n",
       "^the job was killed by SIGKILL"},
      {Prefixed(" 3: ", Raise("KeyError: 'x'")) +
           "srun: error: n2: task 3: Exited with exit code 1\n",
       "^rank 3 .*KeyError"},
      {"job.sh: line 9:  4711 Segmentation fault      (core dumped) python t.py\n",
       "^the job was killed by SIGSEGV"},
      {"train.py: error: unrecognized arguments: --lr\n" + Torchrun(0, 0, 2),
       "^rank 0 .* status 2.*unrecognized arguments"},
      {Raise("KeyError: 'x'", "run") + Torchrun(1, 1, 1), "^rank 1 .*KeyError"},
      {Torchrun(1, 1, -9) + oom_kill, "^rank 1 .* was killed for running out of memory"},
      {kOutOfTime + RaiseOn(0, "AttributeError: x") + Torchrun(0, 0, 1),
       "^the job was stopped at its time limit"},
      {RaiseOn(0, kPeerGone) + "[2025-06-01T01:02:03.456] error: *** JOB 7 ON n1 CANCELLED AT 2025 "
                               "DUE TO NODE FAILURE ***\n",
       "^the job lost a node"},
      {RaiseOn(0, "KeyError: 'x'") +
           "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2025 ***\n",
       "^rank 0 raised"},
      {Raise("TypeError: x", "main") +
           "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n",
       "status 1.*TypeError"},
      {Training() + Raise("OSError: its message\ngoes on", "main"), "may have gone on.*OSError"},
      {"python: can't open file 't.py': [Errno 2] No such file or directory\n", "can't open file"},
      {"[1]    83815 segmentation fault  python t.py\n", "SIGSEGV"},
      {"pdsh@a: b: ssh exited with exit code 247\n", "SIGKILL"},
      {"Traceback (most recent call last):\n  File \"t.py\", line 9, in <module>\n",
       "ends within this traceback"},
      {"rankrun: rank 1 (n1, pid 9) was killed by SIGKILL after 3 s\n", "^rank 1 .* SIGKILL"},
      {"dist_world_size=2\nKilling subprocess 7\nKilling subprocess 8\n" + Raise("KeyError: 1") +
           Raise("KeyError: 1"),
       "all 2 ranks failed"},
      {"Exception in thread main\n" + Raise("KeyError: 1"), "KeyError"},
      {Raise("KeyboardInterrupt"), "^the job was stopped by SIGINT"},
  });
}

TEST(ExplainLog, AnErrorThatTheJobGotOverIsNoFailure) {
  const std::string failed = RaiseOn(0, "KeyError: 'x'") + Torchrun(0, 0, 1);
  ExpectEach({
      {"", "^none"},
      {"slurmstepd: error: couldn't chdir to `/w'\n" + Training(), "^none"},
      {Raise("ImportError: no apex") + Training(), "^none"},
      {Training() + Raise(kNoRoom, "train") + "all done\n", "^none"},
      {Training() + Raise("OSError: [Errno 16] Device or resource busy", "_run_finalizers"),
       "^none"},
      {Training() + "Exception ignored in: <function f>\n" + Raise("OSError: x", "__del__"),
       "^none"},
      {Training() + "[E101 ProcessGroupNCCL.cpp:5] [Rank 2] Collective raised the following async "
                    "exception: NCCL error\nncclSystemError: System call\n",
       "^none"},
      {Raise("ImportError: no apex") + Training() + TimeOut(1) + Torchrun(1, 1, -6),
       "^rank 0 hung"},
      {Raise(kNoRoom, "train") + Torchrun(1, 1, -9), "^rank 1 .* SIGKILL"},
      {Raise(kNoRoom) + Training(1) + Torchrun(1, 1, 3), "^rank 1 .* status 3\n  unknown"},
      {failed + kGreeting + Training(1), "^earlier none"},
      {failed + Training(), "^earlier none"},
      {failed + kGreeting + Torchrun(1, 1, -11), "^earlier rank 1 .* SIGSEGV"},
      {failed + Training(5) + RaiseOn(1, kNoRoom), "^earlier rank 1 ran out"},
      {RaiseOn(0, "KeyError: 'x'") + Torchrun(0, 0, 1, 1, false) + Training(2), "^earlier none"},
      {RaiseOn(0, "KeyError: 'x'") + Torchrun(0, 0, 1, 1, false) + RaiseOn(1, kNoRoom) +
           Torchrun(1, 1, 1),
       "^earlier rank 1 "},
      {failed + kGreeting + RaiseOn(2, kPeerGone) + Torchrun(2, 0, 1), "^rank 0 .*KeyError"},
  });
}

TEST(ExplainLog, ReadsALogInWhateverShape) {
  const std::string log =
      Training(3) + RaiseOn(0, kPeerGone) + RaiseOn(1, "ValueError: bad") + Torchrun(0, 0, 1);
  const std::string plain = Explained(log);
  ASSERT_THAT(plain, ContainsRegex("^rank 1 raised"));
  for (const std::string& shaped :
       {"\xef\xbb\xbf" + ReplaceAll(log, "\n", "\r\n"),
        Prefixed("2025-04-01T07:45:48.1234567Z ", log), Prefixed(" 0: ", log),
        Prefixed("[07:45:48] ", log), Prefixed("(head, rank=0, pid=77) ", log),
        Prefixed("node-1: ", log), Prefixed("\x1b[31;1m", ReplaceAll(log, "\n", "\x1b[0m\n")),
        Prefixed("\r 10%|#\xff | 1/10\r", log), log.substr(0, log.size() - 1)})
    EXPECT_EQ(Explained(shaped), plain) << shaped;
  EXPECT_EQ(Explained(log, 7), plain);
  ExpectEach({
      {Prefixed("trainer | ", Raise("ValueError: bad") + Torchrun(1, 1, 1)),
       "^rank 1 .*\n  ValueError: bad$"},
      {" 92%|###| 92/100 [36:10<24:45]" + Raise("ValueError: bad"),
       "\n  Traceback.*ValueError: bad$"},
      {log.substr(log.find("[rank1]:     step")), "^rank 1 raised"},
      {"Traceback (most recent call last):Traceback (most recent call last):\n  File \"t.py\", "
       "line 9, in <module>\n"
       "  File \"t.py\", line 9, in <module>\n    main()    main()\n\nRuntimeErrorRuntimeError: : "
       "CUDA error: invalid device ordinal\n"
       "CUDA error: invalid device ordinal\n" +
           Torchrun(1, 1, 1),
       "^rank 1 .*a GPU that it cannot see.*interleaved"},
      {Raise("ValueError: \x1b]0;title\x07"), "\\\\x1b"},
  });
}

}  // namespace
}  // namespace rankrun
