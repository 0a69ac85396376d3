#include "supervisor/monitors/memory_monitor.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "tests/support/scratch.h"

namespace rankrun {
namespace {

TEST(MemoryMonitor, SamplesRanksThatStartedBeforeItsThread) {
  EventLoop loop;
  Timer give_up(loop, [&] { loop.Stop(); });
  give_up.SetAfter(1min);
  size_t sampled = 0;
  const Scratch state;
  Console console;
  const JobSpec spec{.environment = {{"RANKRUN_STATE_DIR", state.path()}}};
  const RunResources resources(loop, spec, CurrentScope(), console);
  MemoryMonitor sampler(
      loop, spec, resources, MemoryPools(), [](const auto&) {},
      [&](const auto& samples) {
        sampled = samples.slots.size();
        loop.Stop();
      });
  sampler.BeginAttempt(false);
  sampler.Follow(0, {ReadProcess(getpid())->id}, getpid());
  ASSERT_TRUE(sampler.Start());
  loop.Run();
  EXPECT_EQ(sampled, 1U);
}

}  // namespace
}  // namespace rankrun
