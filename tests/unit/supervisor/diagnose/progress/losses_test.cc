#include "supervisor/diagnose/progress/losses.h"

#include <gmock/gmock.h>

#include "tests/support/node_driver.h"

namespace rankrun {
namespace {

struct Losing {
  int loading_percent = 0;
  int queued_percent = 0;
  int cpu_percent = 100;  // of each rank's core
  int gpu_percent = 0;
  int ranks = 2;  // of two, that lose so
  Duration from{};
  Duration until = 1h;
  bool takes_steps = true;
};

std::vector<std::string> NoticesOf(const Losing& job) {
  NodeDriver driver({});
  driver.Run(5min, [&](Duration age) {
    for (int rank = 0; rank < 2; ++rank) {
      const int share = rank < job.ranks && age >= job.from && age < job.until ? 1 : 0;
      driver.python(rank).cpus = {0, 1};
      driver.node.rows[rank].sample.cpu += job.cpu_percent * 5ms;
      driver.python(rank).pace.Add(
          {.spent = {500ms, job.gpu_percent * 5ms, share * job.loading_percent * 5ms,
                     share * job.queued_percent * 5ms},
           .steps = job.takes_steps ? age / 100ms : 0,
           .on_gpu = job.gpu_percent > 0});
    }
  });
  return driver.Headlines();
}

TEST(LossWatch, ALossOfOverAThirdIsToldOnce) {
  EXPECT_THAT(NoticesOf({.loading_percent = 60, .gpu_percent = 40}),
              testing::ElementsAre(testing::StartsWith(
                  "21 s: the job has waited for its loader 60% of the last 20 s")));
  EXPECT_THAT(NoticesOf({.loading_percent = 38, .ranks = 1}), testing::SizeIs(1));
  EXPECT_THAT(NoticesOf({.queued_percent = 50}),
              testing::ElementsAre(testing::HasSubstr("more busy threads than its 2 cores")));
}

TEST(LossWatch, NothingElseIs) {
  for (const Losing& job : {Losing{.loading_percent = 32},
                            {.queued_percent = 90, .ranks = 1},
                            {.loading_percent = 90, .from = 3min, .until = 4min},
                            {.loading_percent = 90, .takes_steps = false},
                            {.queued_percent = 50, .cpu_percent = 50},
                            {.queued_percent = 50, .gpu_percent = 95}})
    EXPECT_THAT(NoticesOf(job), testing::IsEmpty());
}

TEST(PaceLog, TheRateOfSlowStepsDoesNotDependOnWhenItIsRead) {
  PaceLog log;
  for (Duration age = 1s; age < 5min; age += 1s) {
    log.Add({.spent = {1s}, .steps = age / 12500ms, .step_age = age % 12500ms});
    if (age > 25s) {
      EXPECT_DOUBLE_EQ(log.Lately().steps_per_second().value_or(0), 0.08);
    }
  }
  for (int second = 0; second < 600; ++second) log.Add({.spent = {1s}, .steps = 23});
  EXPECT_LT(log.Lately().steps_per_second().value_or(1), 0.002);
  EXPECT_DOUBLE_EQ(log.Overall().steps_per_second().value_or(0), 0.08);
}

TEST(PaceLog, APauseChangesNeitherTheCountNorTheRate) {
  PaceLog log;
  for (int second = 1; second <= 6; ++second) {
    if (second == 4) log.NoteResumed();
    log.Add({.spent = {second == 4 ? 60s : 1s}, .steps = second * int64_t{2}});
  }
  EXPECT_EQ(log.Overall().steps, 12);
  EXPECT_DOUBLE_EQ(log.Overall().steps_per_second().value_or(0), 2);
}

}  // namespace
}  // namespace rankrun
