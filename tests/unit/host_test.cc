#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "base/files.h"
#include "base/text.h"
#include "host/gpu.h"
#include "host/ipc/inode_set.h"
#include "host/numa.h"
#include "host/process.h"
#include "host/spawn.h"
#include "signals/tree.h"
#include "tests/unit/scratch.h"

namespace rankrun {
namespace {

using testing::ElementsAre;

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

TEST(Tree, ANoticeGoesToTheTopmostHandlers) {
  const auto process = [](pid_t pid, pid_t parent, bool handles) {
    return Process{
        .id = {pid}, .parent = parent, .caught_signals = handles ? 1ULL << (SIGUSR1 - 1) : 0};
  };
  const auto chosen = [](const std::vector<Process>& tree) {
    std::vector<pid_t> pids;
    for (const Process& handler : TopmostHandlers(tree, 10, SIGUSR1))
      pids.push_back(handler.id.pid);
    return pids;
  };
  EXPECT_THAT(chosen({process(9, 1, true), process(10, 1, false), process(11, 10, true),
                      process(12, 10, true), process(13, 11, true)}),
              ElementsAre(11, 12));
  EXPECT_THAT(chosen({process(9, 1, true), process(10, 1, false)}), ElementsAre(9));
}

TEST(Gpus, VisibleDevicesFollowCudasRules) {
  const std::vector<Gpu> all = {{.index = 0, .uuid = "GPU-aa"},
                                {.index = 1, .uuid = "GPU-ab"},
                                {.index = 2, .uuid = "GPU-c", .mig_uuids = {"MIG-x"}}};
  const auto visible = [&](const std::optional<std::string>& chosen) {
    std::string indices;
    for (const Gpu& gpu : VisibleGpus({all}, chosen)) indices += std::to_string(gpu.index);
    return indices;
  };
  EXPECT_EQ(visible(std::nullopt), "012");
  EXPECT_EQ(visible(""), "");
  EXPECT_EQ(visible("2, 0"), "20");
  EXPECT_EQ(visible("1,7,0"), "1");
  EXPECT_EQ(visible("GPU-ab,MIG-x"), "12");
  EXPECT_EQ(visible("GPU-a"), "");
}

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

TEST(Files, RemovingATreeFollowsNoLink) {
  const Scratch scratch;
  scratch.Write("precious/file", "x");
  scratch.Write("doomed/inner/file", "x");
  ASSERT_EQ(symlink("../precious", (scratch.path() + "/doomed/link").c_str()), 0);
  EXPECT_TRUE(RemoveTree(scratch.path() + "/doomed"));
  EXPECT_THAT(ListFolder(scratch.path()), ElementsAre("precious"));
  EXPECT_TRUE(Exists(scratch.path() + "/precious/file"));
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

TEST(InodeSet, HoldsWhatWasAddedInAnyOrder) {
  InodeSet set;
  std::set<uint64_t> plain;
  for (uint64_t step = 0; step < 300; ++step) {
    set.Add(*plain.insert(step * step % 211).first);
    for (uint64_t inode = 0; inode < 212; ++inode) ASSERT_EQ(set.Has(inode), plain.contains(inode));
  }
}

}  // namespace
}  // namespace rankrun
