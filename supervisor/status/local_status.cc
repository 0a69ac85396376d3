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
  const std::map<int, Outlook> vram = gpus_.Outlooks();
  for (int rank = 0; rank < std::ssize(activity_.ranks()); ++rank) {
    const auto& [latest, activity] = activity_.ranks()[rank];
    RankFacts facts{policy_.placement().first_rank + rank,
                    rank,
                    status.host,
                    policy_.attempt()->ranks()[rank],
                    {.cpu = latest.sample.cpu},
                    {.budget = latest.ram.budget},
                    {},
                    activity};
    if (!facts.history.tree_empty) {
      facts.sample = latest.sample;
      facts.ram = latest.ram;
      if (vram.contains(rank)) facts.vram = vram.at(rank);
    }
    status.ranks.push_back(FiguresOf(facts));
  }
  return status;
}

MemoryRow LocalStatus::MemoryNow() const {
  MemoryRow row{UnixTime(), policy_.plan().counters.attempts - 1, policy_.placement().first_rank};
  for (const Json& rank : Now().ranks) row.ranks.push_back(MemoryPointOf(rank));
  return row;
}

}  // namespace rankrun
