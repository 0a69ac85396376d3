#include "supervisor/status/local_status.h"

#include <unistd.h>

#include "supervisor/status/figures.h"

namespace rankrun {

namespace {

std::string StateOf(const NodePolicy& policy) {
  if (policy.state().leaving) return "stopping";
  if (!policy.has_ranks_running())
    return policy.state().succeeded ? "waiting for other nodes to finish"
           : policy.state().done    ? "waiting"
                                    : "cleaning up";
  if (policy.attempt()->is_stopping()) return "stopping";
  return policy.is_preflight()         ? "preflight"
         : policy.attempt()->recycle() ? "checkpointing"
                                       : "running";
}

}  // namespace

std::vector<Json> FiguresOf(const NodeSnapshot& node, const MemoryDiagnoser& memory,
                            const PaceWatch& paces, Instant now) {
  std::vector<Json> figures;
  for (const Rank& rank : node.ranks()) {
    RankFacts facts{rank, now, {.cpu = rank.sample.cpu}, {.budget = rank.ram.budget}};
    if (!rank.is_gone) {
      facts.sample = rank.sample;
      facts.ram = rank.ram;
      facts.vram = memory.vram().OutlookOf(rank.id.row);
      facts.ram_grows = memory.GrowthOf(rank.id.row, Resource::kRam);
      facts.vram_grows = memory.GrowthOf(rank.id.row, Resource::kVram);
    }
    facts.loader_renewals = memory.renewals().RenewalsOf(rank.id.rank);
    facts.pace = paces.PaceOf(rank, node, now);
    if (const PaceLog* log = node.PaceOf(rank)) {
      facts.steps = FiguresOf(rank.is_running ? log->Lately() : Pace{log->Lately().steps});
      facts.loader_seconds = ToSeconds(log->total().loading);
    }
    if (const GpuSample* gpu = node.gpus.GpuOf(rank.id)) facts.gpu = gpu->index;
    figures.push_back(FiguresOf(facts));
  }
  return figures;
}

JobStatus StatusOf(const JobSpec& spec, const NodePolicy& policy,
                   const std::optional<SaveNews>& saves) {
  const Counters& counters = policy.plan().counters;
  JobStatus status{.id = spec.id,
                   .run_id = spec.run_id,
                   .host = policy.state().info.host,
                   .pid = getpid(),
                   .command = spec.title.substr(0, 1000),
                   .folder = spec.folder,
                   .state = StateOf(policy),

                   .attempts = counters.attempts,
                   .restarts = counters.restarts,
                   .max_restarts = policy.plan().max_restarts + counters.lessons.forgiven,
                   .recycles = counters.recycles,
                   .reforms = counters.reforms,
                   .nodes = policy.placement().nodes};
  if (const std::optional<Order>& order = policy.state().order;
      order && (order->is_stop || order->round == counters.rounds))
    status.after_next_save = order->is_stop ? "stop" : "restart";
  if (saves) {
    status.saves = saves->saves.count;
    if (saves->age) status.seconds_since_save = ToSeconds(*saves->age);
  }
  return status;
}

Result<std::string> AnswerTo(const Order& order, const NodePolicy& policy,
                             const std::optional<SaveNews>& saves) {
  const std::optional<Order>& earlier = policy.state().order;
  const Plan& plan = policy.plan();
  const char* verb = order.is_stop ? "stops" : "restarts";
  if (policy.state().leaving || plan.findings.interruption || plan.phase == Plan::Phase::kOver)
    return Fail("the job is ending already");
  if (plan.phase == Plan::Phase::kGathering) {
    if (order.is_stop || (plan.restart && plan.restart->blockage))
      return fmt::format("{} now", verb);
    return Fail("the job is between attempts, and will run your code as it is when it starts");
  }
  if (order.is_immediate) return fmt::format("{} now", verb);
  if (!saves)
    return Fail("without --checkpoint-dir, rankrun cannot see the job's next save; add --now");
  return fmt::format("{} just after its next save under {}{}", verb, saves->folder,
                     earlier && earlier->is_stop && !order.is_stop ? ", and no longer stops" : "");
}

MemoryRow MemoryRowOf(const std::vector<Json>& ranks, int attempt) {
  MemoryRow row{UnixTime(), attempt, Decoded<int>(ranks.at(0)["rank"])};
  for (const Json& rank : ranks) {
    const size_t place = Decoded<int>(rank["rank"]) - row.first_rank;
    if (place >= static_cast<size_t>(kMostLocalRanks)) continue;
    row.ranks.resize(std::max(row.ranks.size(), place + 1));
    row.ranks[place] = MemoryPointOf(rank);
  }
  return row;
}

}  // namespace rankrun
