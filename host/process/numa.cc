#include "host/process/numa.h"

#include <sched.h>

#include <algorithm>
#include <map>

#include "base/files.h"
#include "base/text.h"

namespace rankrun {
namespace {

constexpr int kMostCpus = 8192;

struct CpuMask {
  cpu_set_t words[kMostCpus / CPU_SETSIZE] = {};
};

class Topology {
 public:
  explicit Topology(std::string sysfs) : sysfs_(std::move(sysfs)) {}

  // Machines with one node say -1.
  int NodeOfDevice(const std::string& address) const {
    return std::max(Number(fmt::format("bus/pci/devices/{}/numa_node", address)), 0);
  }

  CpuSet CpusOfNode(int node) const {
    if (node == 0 && !Exists(sysfs_ + "/devices/system/node")) {  // a kernel without NUMA
      return ParseCpuList(Read("devices/system/cpu/online"));
    }
    return ParseCpuList(Read(fmt::format("devices/system/node/node{}/cpulist", node)));
  }

  CpuSet CpusOfSocketWith(int node) const {
    CpuSet cpus = CpusOfNode(node);
    const int socket = SocketOf(cpus);
    for (const int other : ParseCpuList(Read("devices/system/node/possible"))) {
      CpuSet more = CpusOfNode(other);
      if (!more.empty() && SocketOf(more) == socket) cpus.merge(more);
    }
    return cpus;
  }

  CpuSet CoreOf(int cpu) const {
    return ParseCpuList(
        Read(fmt::format("devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)));
  }

  CpuSet LastLevelCacheOf(int cpu) const {
    const std::string caches = fmt::format("devices/system/cpu/cpu{}/cache", cpu);
    CpuSet sharers;
    int highest = -1;
    for (const std::string& name : ListFolder(fmt::format("{}/{}", sysfs_, caches))) {
      const std::string cache = fmt::format("{}/{}/", caches, name);
      const int level = Number(cache + "level");
      if (level > highest && Read(cache + "type") != "Instruction") {
        highest = level;
        sharers = ParseCpuList(Read(cache + "shared_cpu_list"));
      }
    }
    return sharers;
  }

 private:
  std::string Read(const std::string& path) const {
    return std::string(Trim(ReadFile(fmt::format("{}/{}", sysfs_, path)).value_or("")));
  }

  int Number(const std::string& path) const { return ToNumber<int>(Read(path)).value_or(-1); }

  int SocketOf(const CpuSet& cpus) const {
    if (cpus.empty()) return -1;
    return Number(
        fmt::format("devices/system/cpu/cpu{}/topology/physical_package_id", *cpus.begin()));
  }

  std::string sysfs_;
};

// Groups of CPUs that share something, ordered by their first CPU.
template <typename Sharers>
std::vector<CpuSet> GroupCpus(const CpuSet& cpus, Sharers sharers_of) {
  std::map<int, CpuSet> by_first;
  for (const int cpu : cpus) {
    const CpuSet sharers = sharers_of(cpu);
    by_first[sharers.empty() ? cpu : *sharers.begin()].insert(cpu);
  }
  std::vector<CpuSet> groups;
  groups.reserve(by_first.size());
  for (auto& [first, group] : by_first) groups.push_back(std::move(group));
  return groups;
}

}  // namespace

CpuSet ParseCpuList(std::string_view text) {
  CpuSet cpus;
  for (const std::string_view range : Split(Trim(text), ',')) {
    const std::vector<std::string_view> ends = Split(range, '-');
    const std::optional<int> first = ToNumber<int>(ends.front());
    const std::optional<int> last = ToNumber<int>(ends.back());
    if (!first || !last) continue;
    for (int cpu = *first; cpu <= std::min(*last, kMostCpus - 1); ++cpu) cpus.insert(cpu);
  }
  return cpus;
}

CpuSet AllowedCpus(pid_t pid) {
  CpuMask mask;
  sched_getaffinity(pid, sizeof mask, mask.words);
  CpuSet cpus;
  for (int cpu = 0; cpu < kMostCpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.words)) cpus.insert(cpu);
  }
  return cpus;
}

void BindToCpus(pid_t pid, const CpuSet& cpus) {
  CpuMask mask;
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.words);
  sched_setaffinity(pid, sizeof mask, mask.words);
}

Result<CpuSet> CpusNearGpu(NumaBinding binding, const std::vector<std::string>& gpu_addresses,
                           size_t gpu, const CpuSet& allowed, const std::string& sysfs) {
  const Topology topology(sysfs);
  const int node = topology.NodeOfDevice(gpu_addresses.at(gpu));
  CpuSet cpus =
      binding == NumaBinding::kSocket ? topology.CpusOfSocketWith(node) : topology.CpusOfNode(node);
  std::erase_if(cpus, [&](int cpu) { return !allowed.contains(cpu); });
  if (cpus.empty()) {
    return Fail("GPU {} is on NUMA node {}, where this process may use no CPU (it has {})", gpu,
                node, FormatRanges(allowed));
  }
  if (binding == NumaBinding::kNode || binding == NumaBinding::kSocket) return cpus;

  size_t neighbours = 0;  // GPUs on this node, this one included
  size_t position = 0;
  for (size_t other = 0; other < gpu_addresses.size(); ++other) {
    if (other != gpu && topology.NodeOfDevice(gpu_addresses[other]) != node) continue;
    ++neighbours;
    if (other < gpu) ++position;
  }
  if (binding == NumaBinding::kCoreComplex) {
    auto caches = GroupCpus(cpus, [&](int cpu) { return topology.LastLevelCacheOf(cpu); });
    std::stable_sort(caches.begin(), caches.end(),
                     [](const CpuSet& a, const CpuSet& b) { return a.size() > b.size(); });
    return caches[position % caches.size()];
  }
  auto cores = GroupCpus(cpus, [&](int cpu) { return topology.CoreOf(cpu); });
  const size_t each = cores.size() / std::max<size_t>(neighbours, 1);
  if (each == 0) {
    return Fail("NUMA node {} has {} for {} GPUs", node, Counted(cores.size(), "core"), neighbours);
  }
  const size_t spare = cores.size() - each * neighbours;
  const size_t first = position * each + std::min(position, spare);
  CpuSet share;
  for (size_t core = 0; core < each + (position < spare ? 1 : 0); ++core) {
    share.merge(cores[first + core]);
  }
  return share;
}

}  // namespace rankrun
