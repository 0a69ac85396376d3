#include "supervisor/observe/memory/memory_sampler.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "tests/support/scratch.h"

namespace rankrun {
namespace {

TEST(MemorySampler, SamplesRanksThatStartedBeforeItsThread) {
  EventLoop loop;
  Timer give_up(loop, [&] { loop.Stop(); });
  give_up.SetAfter(1min);
  size_t sampled = 0;
  const Scratch state;
  Console console;
  const JobSpec spec{.environment = {{"RANKRUN_STATE_DIR", state.path()}}};
  const RunResources resources(loop, spec, CurrentScope(), console);
  MemorySampler sampler(loop, spec, resources, MemoryPools(),
                        [&](const auto& samples, const News&) {
                          sampled = samples.size();
                          loop.Stop();
                        });
  sampler.Follow({.round = 1, .ranks = {{{.pid = getpid()}, ReadProcess(getpid())->id}}});
  ASSERT_TRUE(sampler.Start());
  loop.Run();
  EXPECT_EQ(sampled, 1U);
}

}  // namespace
}  // namespace rankrun
