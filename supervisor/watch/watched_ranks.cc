#include "supervisor/watch/watched_ranks.h"

#include <algorithm>
#include <ctime>

namespace rankrun {

namespace {

std::set<FileKey> NamelessFilesOf(const std::vector<Process>& processes) {
  std::set<FileKey> files;
  for (const Process& process : processes) {
    for (const auto& [key, file] : OpenNamelessFiles(process.id.pid)) files.insert(key);
    if (process.state != 'D') files.merge(MappedNamelessFiles(process.id.pid));
  }
  return files;
}

std::vector<Process> Outsiders(const WatchedRanks& ranks) {
  std::set<pid_t> ours;
  for (const auto& [number, rank] : ranks) {
    for (const Process& process : WithDescendants(rank.meter.Processes()))
      ours.insert(process.id.pid);
  }
  std::vector<Process> others;
  for (const pid_t pid : AllPids()) {
    if (auto process = ours.contains(pid) ? std::nullopt : ReadProcess(pid))
      others.push_back(std::move(*process));
  }
  return others;
}

}  // namespace

Duration TimeToUse(Bytes room, Duration shortest) {
  // Faster than one process touches new huge pages.
  constexpr double kFastestGrowth = 24.0 * kGiB;
  const double seconds = std::min(static_cast<double>(room) / kFastestGrowth, 1.0);
  return std::clamp(FromSeconds(seconds), shortest, kLongestInterval);
}

Duration ThreadCpuTime() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

bool WatchedRank::MayRead(int cost_multiple) const {
  return Clock::now() - read_at >= reading_cost * cost_multiple;
}

MemoryScene WatchedRank::Scene(const Usage& usage) const {
  return {.rank = number, .usage = usage, .trend = history.FindTrend(), .recycles = recycles};
}

std::optional<Usage> ReadRank(WatchedRank& rank, const WatchedRanks& all, bool is_for_kill) {
  RankMeter::Sharing sharing;
  sharing.is_of_job = [&, caught_up = false](const FileKey& key) mutable -> std::optional<bool> {
    if (rank.journal == nullptr) return std::nullopt;
    if (!std::exchange(caught_up, true)) rank.journal->CatchUp();
    return rank.journal->Made(key.second);
  };
  sharing.other_ranks_holding =
      [&, holders = std::optional<std::map<FileKey, int>>()](const FileKey& key) mutable {
        if (!holders) {
          holders.emplace();
          for (const auto& [number, other] : all) {
            if (number == rank.number) continue;
            for (const FileKey& held : NamelessFilesOf(other.meter.Processes())) ++(*holders)[held];
          }
        }
        return (*holders)[key];
      };
  if (is_for_kill) {
    sharing.is_held_outside =
        [&, held = std::optional<std::set<FileKey>>()](const FileKey& key) mutable {
          if (!held) held = NamelessFilesOf(Outsiders(all));
          return held->contains(key);
        };
  }
  const Duration cpu_before = ThreadCpuTime();
  const Bytes solid = rank.meter.Solid().total();
  const Bytes suspected = rank.meter.Suspected();
  const std::optional<Usage> usage = rank.meter.ReadExactly(sharing);
  rank.read_at = Clock::now();
  rank.reading_cost = ThreadCpuTime() - cpu_before;
  if (usage) rank.history.AddAfterGap(rank.read_at, *usage);
  if (usage && suspected > solid) {
    const bool was_true = usage->total() - solid > std::max((suspected - solid) / 4, kMiB);
    rank.false_alarms = was_true ? 0 : std::min(rank.false_alarms + 1, 5);
  }
  return usage;
}

}  // namespace rankrun
