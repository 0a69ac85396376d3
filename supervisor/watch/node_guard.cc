#include "supervisor/watch/node_guard.h"

#include <algorithm>
#include <set>

#include "base/exit_codes.h"

namespace rankrun {

Bytes NodeGuard::FloorOf(const MemoryPool& pool) const {
  if (min_free_) return min_free_->Of(pool.limit);
  // A machine freezes long before it is full. A cgroup does not, and jobs are sized to fill one.
  return pool.is_machine ? std::clamp(pool.limit / 20, 32 * kMiB, 1 * kGiB)
                         : std::clamp(pool.limit / 32, 16 * kMiB, 256 * kMiB);
}

Duration NodeGuard::Check(const std::vector<MemoryPool>& pools) {
  Duration interval = kLongestInterval;
  for (const MemoryPool& pool : pools) {
    const Bytes floor = FloorOf(pool);
    if (floor == 0 || pool.limit == 0) continue;
    interval = std::min(interval, TimeToUse(pool.available - floor / 2));
    if (pool.available < floor && Clock::now() >= act_on_shortage_at_) ActOnShortage(pool);
  }
  return interval;
}

bool NodeGuard::JobIsMainUser(const MemoryPool& pool, Bytes job) const {
  const Bytes held = pool.anonymous + pool.shared;
  if (job < held / 4 || job >= held / 2) return job >= held / 2;
  // Among many users, the main one is the largest.
  std::set<pid_t> ours;
  for (const auto& [number, rank] : ranks_) {
    for (const Process& process : rank.meter.Processes()) ours.insert(process.id.pid);
  }
  Bytes unseen = held - job;  // other containers' and files in tmpfs: it may all be one user's
  for (const pid_t pid : AllPids()) {
    if (ours.contains(pid)) continue;
    const Bytes other = ReadResidentMemory(pid).value_or(ResidentMemory()).anonymous;
    if (other >= job) return false;
    unseen -= other;
  }
  return unseen < job;
}

void NodeGuard::ActOnShortage(const MemoryPool& pool) {
  const auto size_of = [&](const WatchedRank& rank) {
    return rank.meter.Solid().total() + (pool.is_machine ? rank.unified_gpu : 0);
  };
  const auto total = [&] {
    Bytes sum = 0;
    for (const auto& [number, rank] : ranks_) sum += size_of(rank);
    return sum;
  };
  // What an earlier victim holds is about to be free.
  for (const auto& [number, rank] : ranks_) {
    if (rank.condemned && !rank.meter.Processes().empty()) return;
  }
  if (2 * total() < pool.anonymous + pool.shared) {  // copied pages show only in a reading
    for (auto& [number, rank] : ranks_) {
      if (!rank.meter.IsSimple() && rank.MayRead(rank.false_alarms == 0 ? 0 : 20))
        ReadRank(rank, ranks_);
    }
  }
  const std::string shortage =
      fmt::format("{} has {} available of {}; the floor is {} (--min-free-mem)", pool.name,
                  FormatSize(std::max<Bytes>(pool.available, 0)), FormatSize(pool.limit),
                  FormatSize(FloorOf(pool)));
  const auto largest = std::ranges::max_element(ranks_, {}, [&](const auto& entry) {
    return entry.second.condemned ? 0 : size_of(entry.second);
  });
  if (largest == ranks_.end() || largest->second.condemned) return;
  if (!JobIsMainUser(pool, total())) {
    act_on_shortage_at_ = Clock::now() + 100ms;
    if (Clock::now() - began_ < 1s || std::exchange(said_shortage_, true)) return;
    return report_(
        event::Noticed{{.what = "is short of memory that others are using",
                        .details = {{"node", shortage}, {"using", FormatSize(total())}}}});
  }
  auto& [number, rank] = *largest;
  rank.condemned = true;
  const Usage usage = rank.meter.Solid();
  Cause cause{.kind = CauseKind::kNodeMemory,
              .exit_code = kExitOutOfMemory,
              .local_rank = number,
              .what = "was stopped before the node ran out of memory",
              .details = {{"node", shortage},
                          {"using", fmt::format("{}, of the job's {}", FormatSize(size_of(rank)),
                                                FormatSize(total()))}}};
  MemoryScene scene = rank.Scene(usage);
  if (const Bytes on_gpu = size_of(rank) - usage.total(); on_gpu > usage.total()) {
    scene = {.resource = Resource::kVram,
             .usage = {.own = on_gpu},
             .where = FormatSize(on_gpu) + " on the GPU, which takes it from the machine's memory"};
  }
  for (Detail& detail : Diagnose(scene)) cause.details.push_back(std::move(detail));
  report_(event::Condemned{std::move(cause)});
}

}  // namespace rankrun
