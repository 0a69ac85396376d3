#include "host/process/numa.h"

#include <gmock/gmock.h>

#include "base/text.h"
#include "tests/support/scratch.h"

namespace rankrun {
namespace {

// One socket of two nodes; 4 cores of 2 threads on node 0, with caches of 1 and 3 cores.
TEST(Numa, EachBindingPicksTheCpusThatTorchrunDoes) {
  const Scratch sysfs;
  sysfs.Write("devices/system/node/possible", "0-1\n");
  sysfs.Write("devices/system/node/node0/cpulist", "0-3,8-11\n");
  sysfs.Write("devices/system/node/node1/cpulist", "4-7\n");
  for (int cpu = 0; cpu < 12; ++cpu) {
    const std::string folder = fmt::format("devices/system/cpu/cpu{}/", cpu);
    sysfs.Write(folder + "topology/physical_package_id", "0\n");
    sysfs.Write(folder + "topology/thread_siblings_list",
                fmt::format("{},{}", cpu % 8, cpu % 8 + 8));
    sysfs.Write(folder + "cache/index3/level", "3\n");
    sysfs.Write(folder + "cache/index3/shared_cpu_list", cpu % 8 == 0 ? "0,8" : "1-3,9-11");
  }
  sysfs.Write("bus/pci/devices/a/numa_node", "-1\n");
  sysfs.Write("bus/pci/devices/far/numa_node", "1\n");
  const auto cpus = [&](NumaBinding binding, size_t gpu, const char* allowed = "0-11") {
    const auto near =
        CpusNearGpu(binding, {"a", "far", "b", "c"}, gpu, ParseCpuList(allowed), sysfs.path());
    return near ? FormatRanges(*near) : "refused";
  };
  EXPECT_EQ(cpus(NumaBinding::kNode, 0), "0-3,8-11");
  EXPECT_EQ(cpus(NumaBinding::kNode, 1, "0-5"), "4-5");
  EXPECT_EQ(cpus(NumaBinding::kNode, 1, "0-3"), "refused");
  EXPECT_EQ(cpus(NumaBinding::kSocket, 1), "0-11");
  EXPECT_EQ(cpus(NumaBinding::kExclusive, 0), "0-1,8-9");
  EXPECT_EQ(cpus(NumaBinding::kExclusive, 3), "3,11");
  EXPECT_EQ(cpus(NumaBinding::kExclusive, 0, "0-1"), "refused");
  EXPECT_EQ(cpus(NumaBinding::kCoreComplex, 0), "1-3,9-11");
  EXPECT_EQ(cpus(NumaBinding::kCoreComplex, 2), "0,8");
  EXPECT_EQ(cpus(NumaBinding::kCoreComplex, 3), "1-3,9-11");
}

}  // namespace
}  // namespace rankrun
