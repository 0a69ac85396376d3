#include "host/process/process.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "base/files.h"
#include "base/text.h"
#include "host/process/spawn.h"

namespace rankrun {
namespace {

TEST(Process, AHostileNameDoesNotShiftTheFields) {
  const auto process = ParseStat(
      "42 (a) Z 1 (b) S 7 42 42 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 3 0 5150 1 2 3 4 5 6 7 8 0 0 0 "
      "512 0 0 0 17");
  ASSERT_TRUE(process);
  EXPECT_EQ(process->name, "a) Z 1 (b");
  EXPECT_EQ(process->state, 'S');
  EXPECT_EQ(process->parent, 7);
  EXPECT_EQ(process->id.started, 5150U);
  EXPECT_EQ(process->caught_signals, 1U << (SIGUSR1 - 1));
  EXPECT_FALSE(ParseStat("42 (cut) S 7"));
}

TEST(Process, AReusedPidIsNotSignalled) {
  ProcessId self = ReadProcess(getpid())->id;
  EXPECT_TRUE(SignalProcess(self, 0));
  --self.started;
  EXPECT_FALSE(SignalProcess(self, SIGKILL));
}

TEST(Process, AListMadeWithoutDescriptorsIsNotTakenForEmpty) {
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  ChildFinder sighted;
  sighted.OwnChildren();
  EXPECT_FALSE(sighted.was_blind());

  const rlimit none{0, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &none);
  ChildFinder blind;
  blind.OwnChildren();
  setrlimit(RLIMIT_NOFILE, &usual);
  EXPECT_TRUE(blind.was_blind());
}

TEST(Spawn, NoChildIsLostWhenDescriptorsRunShort) {
  if (Lookup(CurrentEnvironment(), "RANKRUN_TEST_SANITIZER"))
    GTEST_SKIP() << "a sanitizer needs files of its own";
  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  int started = 0;
  for (rlim_t most = 3; most < 64; ++most) {
    const rlimit few{most, usual.rlim_max};
    setrlimit(RLIMIT_NOFILE, &few);
    const Result<ProcessId> child = Spawn({.program = "/bin/true", .argv = {"true"}});
    setrlimit(RLIMIT_NOFILE, &usual);
    EXPECT_EQ(wait(nullptr), child ? child->pid : -1) << "with " << most << " descriptors";
    started += child ? 1 : 0;
  }
  EXPECT_GT(started, 0);
}

TEST(ProcessId, OnlyThatVeryProcessCanBeSignalled) {
  const ProcessId self = ReadProcess(getpid())->id;
  EXPECT_TRUE(SignalProcess(self, 0));
  for (const ProcessId other : {ProcessId(), ProcessId{-1}, ProcessId{self.pid, self.started + 1},
                                ProcessId::OfUnreapedChild(getppid())}) {
    EXPECT_FALSE(SignalProcess(other, 0) || SignalGroupOf(other, 0) || SignalMainThread(other, 0));
    EXPECT_TRUE(ChildrenOf(other).empty());
  }
}

}  // namespace
}  // namespace rankrun
