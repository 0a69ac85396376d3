#include "host/process/cores.h"

#include "base/files.h"
#include "base/text.h"
#include "host/memory/memory_pools.h"

namespace rankrun {

std::optional<double> ReadCpuQuota(const std::string& root) {
  const std::optional<CgroupPlace> place = FindCgroup("cpu", root);
  if (!place) return std::nullopt;
  std::optional<double> least;
  for (std::string folder = place->folder; folder.size() >= place->mount.size();
       folder = ParentOf(folder)) {
    const auto read = [&](const char* name) { return ReadFile(folder + name, 64).value_or(""); };
    const std::string text =
        place->v2 ? read("/cpu.max") : read("/cpu.cfs_quota_us") + read("/cpu.cfs_period_us");
    const std::vector<std::string_view> words = Words(text);
    if (words.size() == 2 && ToDecimal(words[0]) > 0 && ToDecimal(words[1]) > 0) {
      const double cores = ToDecimal(words[0]).value_or(0) / ToDecimal(words[1]).value_or(1);
      least = std::min(least.value_or(cores), cores);
    }
    if (folder == "/") break;
  }
  return least;
}

CpuTicks ReadCpuTicks(const CpuSet& cpus, const std::string& root) {
  CpuTicks ticks;
  const std::string text = ReadFile(root + "/proc/stat").value_or("");
  for (const std::string_view line : Split(text, '\n')) {
    if (!line.starts_with("cpu")) break;
    // cpuN user nice system idle iowait irq softirq steal ...
    const std::vector<std::string_view> words = Words(line.substr(3));
    if (words.size() < 9 || line[3] == ' ' || !cpus.contains(ToNumber<int>(words[0]).value_or(-1)))
      continue;
    for (size_t at = 1; at < 9; ++at) {
      const int64_t count = ToNumber<int64_t>(words[at]).value_or(0);
      ticks.all += count;
      ticks.idle += at == 4 || at == 5 ? count : 0;
    }
  }
  return ticks;
}

}  // namespace rankrun
