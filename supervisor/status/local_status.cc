#include "supervisor/status/local_status.h"

#include <unistd.h>

#include "host/net/net.h"
#include "supervisor/status/figures.h"

namespace rankrun {

std::string LocalStatus::State() const {
  if (policy_.state().leaving) return "stopping";
  if (!policy_.has_ranks_running())
    return policy_.state().succeeded ? "waiting for other nodes to finish"
           : policy_.state().done    ? "waiting"
                                     : "cleaning up";
  if (policy_.attempt()->is_stopping()) return "stopping";
  return policy_.is_preflight()         ? "preflight"
         : policy_.attempt()->recycle() ? "checkpointing"
                                        : "running";
}

JobStatus LocalStatus::Now() const {
  const Counters& counters = policy_.plan().counters;
  JobStatus status{.run_id = spec_.run_id,
                   .host = HostName(),
                   .pid = getpid(),
                   .command = spec_.title.substr(0, 1000),
                   .state = State(),
                   .uptime_seconds = ToSeconds(Clock::now() - began_),
                   .attempts = counters.attempts,
                   .restarts = counters.restarts,
                   .max_restarts = policy_.plan().max_restarts,
                   .recycles = counters.recycles,
                   .reforms = counters.reforms,
                   .nodes = policy_.placement().nodes};
  if (const std::optional<SaveNews> news = saves_.News()) {
    status.saves = news->saves.count;
    if (news->age) status.seconds_since_save = ToSeconds(*news->age);
  }
  const std::map<int, Outlook> vram[] = {gpus_.Outlooks(), gpus_.InnerOutlooks()};
  for (const ActivityMonitor::Rank& rank : activity_.Ranks()) {
    const auto& [latest, activity] = *rank.tree;
    RankFacts facts{rank, status.host, {.cpu = latest.sample.cpu}, {.budget = latest.ram.budget},
                    {},   activity};
    if (!rank.is_gone) {
      facts.sample = latest.sample;
      facts.ram = latest.ram;
      if (const auto& outlooks = vram[rank.is_inner]; outlooks.contains(rank.local_rank))
        facts.vram = outlooks.at(rank.local_rank);
      facts.ram_grows = growth_.CauseOf(rank.is_inner, rank.local_rank, Resource::kRam);
      facts.vram_grows = growth_.CauseOf(rank.is_inner, rank.local_rank, Resource::kVram);
    }
    facts.loader_renewals = renewals_.RenewalsOf(rank.rank);
    facts.pace = stragglers_.PaceOf(rank);
    status.ranks.push_back(FiguresOf(facts));
  }
  return status;
}

MemoryRow LocalStatus::MemoryNow() const {
  const std::vector<Json> ranks = Now().ranks;
  MemoryRow row{UnixTime(), policy_.plan().counters.attempts - 1,
                Decoded<int>(ranks.at(0)["rank"])};
  for (const Json& rank : ranks) {
    const size_t place = Decoded<int>(rank["rank"]) - row.first_rank;
    if (place >= static_cast<size_t>(kMostLocalRanks)) continue;
    row.ranks.resize(std::max(row.ranks.size(), place + 1));
    row.ranks[place] = MemoryPointOf(rank);
  }
  return row;
}

}  // namespace rankrun
