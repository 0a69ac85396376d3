#include "host/process/cores.h"

#include "tests/support/scratch.h"

namespace rankrun {
namespace {

TEST(Cores, TheTightestQuotaCountsInEitherVersionOfCgroups) {
  const Scratch root;
  root.Write("proc/self/cgroup", "0::/pod/box\n");
  root.Write("proc/self/mountinfo",
             "1 0 0:1 / /cg rw - cgroup2 none rw\n2 0 0:2 / /v1 rw - cgroup none rw,cpu,cpuacct\n");
  root.Write("cg/pod/box/cpu.max", "max 100000\n");
  EXPECT_EQ(ReadCpuQuota(root.path()), std::nullopt);
  root.Write("cg/pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(ReadCpuQuota(root.path()), 2.5);
  root.Write("proc/self/cgroup", "3:cpu,cpuacct:/box\n0::/pod/box\n");
  root.Write("v1/box/cpu.cfs_quota_us", "400000\n");
  root.Write("v1/box/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(ReadCpuQuota(root.path()), 4);
}

TEST(Cores, OnlyTheJobsOwnCountAsIdle) {
  const Scratch root;
  root.Write(
      "proc/stat",
      "cpu  1 0 0 99 0 0 0 0 0 0\ncpu0 1 0 0 90 0 0 0 0 0 0\ncpu1 6 0 1 2 1 0 0 0 0 0\nintr 1\n");
  const CpuTicks ticks = ReadCpuTicks({1}, root.path());
  EXPECT_EQ(std::pair(ticks.idle, ticks.all), std::pair(int64_t{3}, int64_t{10}));
}

}  // namespace
}  // namespace rankrun
