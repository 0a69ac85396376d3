#include "host/memory/rank_cgroups.h"

#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "base/random.h"
#include "base/text.h"
#include "host/ipc/object.h"
#include "host/memory/memory_pools.h"
#include "host/memory/process_memory.h"

namespace rankrun {
namespace {

// The sampler is to act first, since it can explain; the kernel is the backstop.
constexpr Bytes kBackstopSlack = 112 * kMiB;

bool Write(const std::string& folder, const char* file, std::string_view text) {
  return static_cast<bool>(WriteExistingFile(fmt::format("{}/{}", folder, file), text));
}

std::string Read(const std::string& folder, const char* file) {
  return ReadFile(fmt::format("{}/{}", folder, file)).value_or("");
}

// Root can write to any cgroup, so for root it takes systemd's word, where there is a systemd.
bool IsDelegated(const std::string& folder) {
  if (access(folder.c_str(), W_OK) != 0 || access((folder + "/cgroup.procs").c_str(), W_OK) != 0)
    return false;
  if (geteuid() != 0 || !Exists("/run/systemd/system")) return true;
  return getxattr(folder.c_str(), "trusted.delegate", nullptr, 0) > 0 ||
         getxattr(folder.c_str(), "user.delegate", nullptr, 0) > 0;
}

std::vector<std::string> GroupsIn(const std::string& folder) {
  std::vector<std::string> names = ListFolder(folder);
  std::erase_if(names, [&](const std::string& name) { return !IsFolder(folder + "/" + name); });
  return names;
}

}  // namespace

std::optional<std::string> RankCgroups::FindDelegated() {
  const std::optional<CgroupPlace> place = FindCgroup("memory");
  if (!place || !place->v2 || !IsDelegated(place->folder)) return std::nullopt;
  return place->folder;
}

std::optional<RankCgroups> RankCgroups::Create(int ranks) {
  const std::string own = FindDelegated().value_or("");
  if (own.empty()) return std::nullopt;
  RankCgroups groups{fmt::format("{}/rankrun-{}", own, RandomName(8))};
  bool made = MakeFolders(groups.folder + "/launcher") &&
              Write(groups.folder, "launcher/cgroup.procs", "0");
  if (made && !Contains(Read(own, "cgroup.subtree_control"), "memory")) {
    groups.enabled_memory = Write(own, "cgroup.subtree_control", "+memory");
  }
  Write(groups.folder, "cgroup.subtree_control", "+memory");
  for (int rank = 0; made && rank < ranks; ++rank) {
    made = static_cast<bool>(MakeFolders(groups.GroupOf(rank)));
    Write(groups.GroupOf(rank), "memory.oom.group", "1");
  }
  if (made) return groups;
  groups.Dismantle();
  return std::nullopt;
}

void RankCgroups::Dismantle() const {
  if (!FitsPattern(BaseName(folder).c_str(), "rankrun-????????")) return;
  for (const std::string& name : GroupsIn(folder)) {
    if (name == "launcher") continue;
    Write(folder + "/" + name, "cgroup.kill", "1");
    rmdir((folder + "/" + name).c_str());
  }
  const std::string own = ParentOf(folder);
  Write(folder, "cgroup.subtree_control", "-memory");
  if (enabled_memory && GroupsIn(own).size() == 1) Write(own, "cgroup.subtree_control", "-memory");
  // A process that is exiting cannot be moved, and is gone in a moment.
  for (int tries = 0; tries < 200 && rmdir((folder + "/launcher").c_str()) != 0 && errno == EBUSY;
       ++tries) {
    const std::string members = Read(folder, "launcher/cgroup.procs");
    for (const std::string_view pid : Words(members)) Write(own, "cgroup.procs", pid);
    if (tries > 0) usleep(2000);
  }
  rmdir(folder.c_str());
}

std::string RankCgroups::GroupOf(int rank) const { return fmt::format("{}/rank-{}", folder, rank); }

std::optional<Bytes> RankCgroups::Limit(int rank, Bytes budget, Bytes counted_shared) const {
  const std::string stat = Read(GroupOf(rank), "memory.stat");
  if (stat.empty()) return std::nullopt;
  const auto field = [&](std::string_view key) { return FindAmount(stat, key).value_or(0); };
  const Bytes kernel = KernelMemoryIn(stat);
  const Bytes uncounted = kernel + std::max<Bytes>(field("shmem") - counted_shared, 0);
  const Bytes limit = budget + kBackstopSlack + uncounted;
  if (std::abs(ReadCgroupNumber(GroupOf(rank) + "/memory.max").value_or(0) - limit) > 8 * kMiB) {
    Write(GroupOf(rank), "memory.max", std::to_string(limit));
  }
  return limit - field("anon") - field("shmem") - kernel;
}

void RankCgroups::LiftLimit(int rank) const { Write(GroupOf(rank), "memory.max", "max"); }

int64_t RankCgroups::LimitHits(int rank) const {
  return FindAmount(Read(GroupOf(rank), "memory.events"), "oom").value_or(0);
}

}  // namespace rankrun
