#include "supervisor/diagnose/memory/gpu_release.h"

#include <gmock/gmock.h>

#include "tests/support/samples.h"

namespace rankrun {
namespace {

using testing::IsEmpty;

DriverSample UsedBy(const GpuUser& user, Duration age = 0s) {
  return {kStart + age, {{.total = 8 * kGiB, .used = user.used, .users = {user}}}, age};
}

TEST(GpuRelease, WaitsForTheJobsMemoryAndBrieflyForNobodys) {
  const GpuUser of_job{.used = kGiB, .is_alive = false, .was_of_job = true};
  const GpuUser of_nobody{.used = kGiB, .is_alive = false};
  const struct {
    GpuUser user;
    Duration age;
    bool before_restart, waits;
  } kCases[] = {{of_job, 9s, false, true},     {of_job, 10s, true, false},
                {of_nobody, 1s, true, true},   {of_nobody, 6s, true, false},
                {of_nobody, 1s, false, false}, {{.used = kGiB}, 1s, true, false}};
  for (const auto& [user, age, before_restart, waits] : kCases) {
    const ReleaseWait wait{kStart, kStart + 10s, before_restart};
    EXPECT_EQ(wait.Judge(UsedBy(user, age), {}).keeps_waiting, waits) << ToSeconds(age);
  }
}

TEST(GpuRelease, AGpuIsBusyOnlyWithMemoryThatIsSurelyAnothers) {
  EXPECT_EQ(FindBusyGpus(UsedBy({.used = 4 * kGiB}, 9s)).size(), 1U);
  EXPECT_EQ(FindBusyGpus(UsedBy({.used = 4 * kGiB, .is_alive = false}, 1s)).size(), 1U);
  EXPECT_THAT(FindBusyGpus(UsedBy({.used = 4 * kGiB, .is_alive = false}, 9s)), IsEmpty());
  EXPECT_THAT(FindBusyGpus(UsedBy({.used = 100 * kMiB}, 1s)), IsEmpty());
}

}  // namespace
}  // namespace rankrun
