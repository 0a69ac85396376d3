#include "supervisor/observe/memory/rank_meter.h"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace rankrun {
namespace {

TEST(RankMeter, AReadingThatMissedAForkIsNotValid) {
  RankMeter meter({.root = ReadProcess(getpid())->id}, JobStart::Now());
  const RankMeter::Sharing sharing{[](const FileKey&) { return true; },
                                   [](const FileKey&) { return 0; }};
  meter.Walk();
  const pid_t child = fork();
  if (child == 0) _exit(pause());
  ASSERT_GT(child, 0);
  EXPECT_FALSE(meter.ReadExactly(sharing));
  EXPECT_TRUE(meter.ReadExactly(sharing));
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

}  // namespace
}  // namespace rankrun
