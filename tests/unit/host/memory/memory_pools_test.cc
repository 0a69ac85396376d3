#include "host/memory/memory_pools.h"

#include <gmock/gmock.h>

#include "tests/support/scratch.h"

namespace rankrun {
namespace {

TEST(Pools, AContainersV1LimitIsFoundAndItsCacheIsNotUse) {
  const Scratch root;
  root.Write("proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 900000 kB\n");
  root.Write("proc/self/cgroup", "4:cpu,memory:/docker/a/job\n0::/\n");
  root.Write("proc/self/mountinfo",
             "1 0 0:1 / /v2 rw - cgroup2 c rw\n2 0 0:2 /docker/a /m rw - cgroup c rw,cpu,memory\n");
  root.Write("m/job/memory.limit_in_bytes", "9223372036854771712\n");
  root.Write("m/job/memory.oom_control", "oom_kill_disable 0\noom_kill 4\n");
  root.Write("m/memory.limit_in_bytes", "5000\n");
  root.Write("m/memory.stat",
             "total_cache 4000\ntotal_rss_huge 1\ntotal_rss 700\ntotal_shmem 300\n");
  const MemoryPools pools(root.path());
  EXPECT_EQ(pools.ReadAll().size(), 2U);
  EXPECT_EQ(pools.Smallest().available, 4000);
  EXPECT_EQ(pools.OomKills(), 4);
}

}  // namespace
}  // namespace rankrun
