#include "supervisor/watch/watched_ranks.h"

#include <algorithm>
#include <ctime>

namespace rankrun {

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

std::optional<Usage> ReadRank(WatchedRank& rank, const WatchedRanks& all) {
  std::optional<std::map<FileKey, int>> holders;
  const auto other_holders = [&](const FileKey& key) {
    if (!holders) {
      holders.emplace();
      for (const auto& [other_number, other] : all) {
        std::map<FileKey, NamelessFile> files;
        for (const Process& process :
             other_number == rank.number ? std::vector<Process>() : other.meter.Processes()) {
          files.merge(OpenNamelessFiles(process.id.pid));
        }
        for (const auto& [held, file] : files) ++(*holders)[held];
      }
    }
    return (*holders)[key];
  };
  const Duration cpu_before = ThreadCpuTime();
  const Bytes solid = rank.meter.Solid().total();
  const Bytes suspected = rank.meter.Suspected();
  const std::optional<Usage> usage = rank.meter.ReadExactly(other_holders);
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
