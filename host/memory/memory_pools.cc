#include "host/memory/memory_pools.h"

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "host/memory/process_memory.h"

namespace rankrun {
namespace {

bool Lists(std::string_view comma_list, std::string_view word) {
  return std::ranges::count(Split(comma_list, ','), word) > 0;
}

MemoryPool ParseMeminfo(std::string_view text) {
  const auto field = [&](std::string_view key) { return FindAmount(text, key).value_or(0); };
  return {.limit = field("MemTotal:"),
          .available =
              FindAmount(text, "MemAvailable:").value_or(field("MemTotal:")) + field("SwapFree:"),
          .anonymous = field("AnonPages:") + field("SwapTotal:") - field("SwapFree:"),
          .shared = field("Shmem:"),
          .free_swap = field("SwapFree:")};
}

}  // namespace

std::optional<Bytes> ReadCgroupNumber(const std::string& path) {
  return ToNumber<Bytes>(Trim(ReadFile(path, 64).value_or("")));
}

Bytes KernelMemoryIn(std::string_view stat) {
  Bytes total = 0;
  for (const char* key : {"kernel_stack", "pagetables", "slab_unreclaimable", "sock"}) {
    total += FindAmount(stat, key).value_or(0);
  }
  return total;
}

std::optional<CgroupPlace> FindCgroup(std::string_view controller, const std::string& root) {
  std::optional<std::string> path;
  bool v2 = true;
  const std::string memberships = ReadFile(root + "/proc/self/cgroup").value_or("");
  for (const std::string_view line : Split(memberships, '\n')) {
    const std::vector<std::string_view> parts = Split(line, ':');
    if (parts.size() < 3 || !(Lists(parts[1], controller) || (parts[1].empty() && v2))) continue;
    path = line.substr(parts[0].size() + parts[1].size() + 2);
    v2 = parts[1].empty();
  }
  const std::string mounts = ReadFile(root + "/proc/self/mountinfo", 16 * kMiB).value_or("");
  for (const std::string_view line : Split(mounts, '\n')) {
    // id parent device root mount-point ... - type source options
    if (!path || !Contains(line, v2 ? " - cgroup2 " : " - cgroup ")) continue;
    const std::vector<std::string_view> words = Words(line);
    if (words.size() < 9 || (!v2 && !Lists(words.back(), controller))) continue;
    // A container is shown its own cgroup as the top of the mount.
    const std::string top(words[3] == "/" ? "" : words[3]);
    if (!(*path + "/").starts_with(top + "/") || Contains(*path, "/..")) continue;
    const std::string mount = root + std::string(words[4]);
    return CgroupPlace{mount, mount + (*path == "/" ? "" : path->substr(top.size())), v2};
  }
  return std::nullopt;
}

MemoryPools::MemoryPools(std::string root)
    : root_(std::move(root)), place_(FindCgroup("memory", root_)) {
  if (!place_) return;
  const Bytes machine = ReadMachine().limit;
  for (std::string folder = place_->folder; folder.size() >= place_->mount.size();
       folder = ParentOf(folder)) {
    const auto limit =
        ReadCgroupNumber(folder + (place_->v2 ? "/memory.max" : "/memory.limit_in_bytes"));
    if (limit && *limit < machine) limited_folders_.push_back(folder);
    if (folder == "/") break;
  }
}

MemoryPool MemoryPools::ReadMachine() const {
  return ParseMeminfo(ReadFile(root_ + "/proc/meminfo").value_or(""));
}

std::vector<MemoryPool> MemoryPools::ReadAll() const {
  const std::string meminfo = ReadFile(root_ + "/proc/meminfo").value_or("");
  std::vector<MemoryPool> pools = {ParseMeminfo(meminfo)};
  for (const std::string& folder : limited_folders_) {
    if (auto pool = ReadCgroup(folder, FindAmount(meminfo, "SwapFree:").value_or(0))) {
      pools.push_back(std::move(*pool));
    }
  }
  return pools;
}

MemoryPool MemoryPools::Smallest() const {
  return std::ranges::min(ReadAll(), {}, &MemoryPool::limit);
}

std::optional<MemoryPool> MemoryPools::ReadCgroup(const std::string& folder,
                                                  Bytes free_swap) const {
  const bool v2 = place_->v2;
  const auto number = [&](const char* name) {
    return ReadCgroupNumber(folder + "/memory." + name);
  };
  const std::optional<Bytes> limit = number(v2 ? "max" : "limit_in_bytes");
  if (!limit) return std::nullopt;
  const std::string stat = ReadFile(folder + "/memory.stat").value_or("");
  const auto field = [&](const std::string& key) {
    return FindAmount(stat, v2 ? key : "total_" + key).value_or(0);
  };
  MemoryPool pool{
      .name = "the cgroup " + (folder == place_->mount ? "/" : folder.substr(place_->mount.size())),
      .is_machine = false,
      .limit = *limit,
      .anonymous = field(v2 ? "anon" : "rss"),
      .shared = field("shmem")};
  // Summed from what cannot be reclaimed. Usage less cache would count cache that is between lists.
  const Bytes used = pool.anonymous + pool.shared + KernelMemoryIn(stat);
  if (const auto most =
          free_swap > 0 ? number(v2 ? "swap.max" : "memsw.limit_in_bytes") : std::nullopt) {
    const Bytes swapped = v2 ? number("swap.current").value_or(0) : field("swap");
    free_swap = std::clamp<Bytes>(*most - (v2 ? 0 : *limit) - swapped, 0, free_swap);
  }
  pool.available = *limit - used + free_swap;
  return pool;
}

int64_t MemoryPools::OomKills() const {
  if (place_) {
    const std::string path =
        place_->folder + (place_->v2 ? "/memory.events" : "/memory.oom_control");
    if (const auto count = FindAmount(ReadFile(path).value_or(""), "oom_kill")) return *count;
  }
  return FindAmount(ReadFile(root_ + "/proc/vmstat").value_or(""), "oom_kill").value_or(0);
}

}  // namespace rankrun
