#include "supervisor/observe/observer.h"

#include "base/text.h"
#include "host/process/cores.h"

namespace rankrun {

Observer::Observer(EventLoop& loop, Parts parts, MemoryPools pools, Handlers handlers)
    : loop_(loop),
      parts_(parts),
      handlers_(std::move(handlers)),
      agents_(loop, parts.spec, node_.pythons, AgentHandlers()),
      memory_(loop, parts.spec, parts.resources, std::move(pools),
              [this](const auto& samples, const News& news) { OnSamples(samples, news); }),
      gpus_(loop, parts.spec, node_,
            {[this] { return Trees(); }, [this](News news) { OnGpuNews(std::move(news)); }}),
      inspector_(loop, {parts.spec, node_, agents_, parts.keepers, [this] { return Trees(); },
                        [this](int slot) { return parts_.resources.HeartbeatFile(slot); }}) {}

AgentServer::Handlers Observer::AgentHandlers() {
  return {
      .ranks_may_differ = [this] { direct_sampler_.SetAfter(0s); },
      .renewal =
          [this](const RenewalAnswer& answer) {
            loop_.Post([this, answer, round = node_.attempt.round] {
              if (round == node_.attempt.round) handlers_.news(answer);
            });
          },
      .imports_noted = handlers_.imports_noted,
      .out_of_descriptors =
          [this] {
            if (!std::exchange(has_warned_of_descriptors_, true))
              parts_.console.PrintMessage(
                  "the job has too many Pythons for ulimit -n, so some show no traceback or stack");
          },
      .for_profiler = [this](const PythonProcess& process,
                             const AgentMessage& message) { profiler_.Take(process, message); },
      .for_debugging = handlers_.debugging};
}

Status Observer::Start() {
  const RunResources& resources = parts_.resources;
  if (const Status listening = resources.agent_folder().empty()
                                   ? kOk
                                   : agents_.Listen(resources.PathOf(AgentServer::kSocket));
      !listening)
    parts_.console.PrintMessage(listening.error().message +
                                ", so tracebacks need @record, and there are no stacks");
  return memory_.Start();
}

bool Observer::FollowPolicy() {
  const NodePolicy& policy = parts_.policy;
  node_.plan = policy.plan();
  if (!policy.attempt()) return false;
  const Attempt& attempt = *policy.attempt();
  AttemptState& state = node_.attempt;
  const bool is_new = policy.has_ranks_running() && policy.state().round != state.round;
  if (is_new) BeginAttempt();
  state.is_steady = attempt.is_steady();
  state.is_undisturbed = attempt.is_undisturbed();
  state.is_lingering = attempt.is_lingering();
  state.is_stopping = attempt.is_stopping();
  state.is_stop_held = attempt.is_stop_held();
  state.is_over = attempt.over();
  state.succeeded = attempt.succeeded();
  state.has_failed = policy.state().failure || node_.plan.findings.failure;
  DirectSampler();
  return is_new;
}

void Observer::BeginAttempt() {
  const NodePolicy& policy = parts_.policy;
  const JobSpec& spec = parts_.spec;
  node_.attempt = {
      .round = policy.state().round,
      .placement = policy.placement(),
      .host = policy.state().info.host,
      .store_host = spec.store.host.empty() ? node_.plan.master_address : spec.store.host,
      .store_port = node_.plan.master_port,
      .started_at = policy.attempt()->started_at(),
      .is_preflight = policy.is_preflight()};
  node_.rows.clear();
  agents_.BeginAttempt([&spec, first_rank = policy.placement().first_rank](int slot) {
    const auto inherited = [&](const char* name) {
      return ToNumber<int>(Lookup(spec.environment, name).value_or(""));
    };
    return spec.has_ranks()
               ? RankVariables{first_rank + slot, spec.virtual_devices.empty() ? slot : 0}
               : RankVariables{inherited("RANK"), inherited("LOCAL_RANK")};
  });
  gpus_.Reseat(policy.gpus());
  if (node_.gpus_at_start) gpus_.AskAfter(0s);
}

// A pause is no rank's doing.
void Observer::NoteResumed() {
  for (Rank& rank : node_.rows) {
    rank.activity.NoteResumed(Clock::now());
    if (rank.heartbeat_at) rank.heartbeat_at = Clock::now();
  }
  for (auto& [number, python] : node_.pythons) {
    python.pace.NoteResumed();
    if (python.tallies) python.tallies->NoteResumed();
  }
}

NodeSnapshot& Observer::Snapshot() {
  if (const std::optional<Attempt>& attempt = parts_.policy.attempt())
    UpdateRanks(attempt->ranks(), agents_.inner_ranks(), agents_.startups(), Clock::now(), node_);
  const StoreServer* store = handlers_.store();
  node_.store_arrivals = store != nullptr ? std::optional(store->arrivals()) : std::nullopt;
  node_.has_clients_waiting_at_store = store != nullptr && store->has_waiting_clients();
  return node_;
}

JobTrees Observer::Trees() {
  JobTrees trees{.left_running = parts_.resources.left_running(),
                 .recent_pids = memory_.RecentPids()};
  for (const Rank& rank : Snapshot().rows) {
    if (rank.id.is_tree()) trees.keepers.push_back(parts_.keepers.KeeperOf(rank.id.slot).id);
    trees.ranks.push_back(rank.id);
  }
  return trees;
}

void Observer::DirectSampler() {
  MemorySampler::Orders orders{node_.attempt.round, !node_.attempt.is_preflight};
  for (const Rank& rank : Snapshot().rows) {
    const KeeperHandle keeper = parts_.keepers.KeeperOf(rank.id.slot);
    const std::optional<AgentServer::Contact> contact = agents_.ContactOf(rank.python);
    if (rank.id.is_tree() ? rank.id.pid != 0 : contact.has_value())
      orders.ranks.push_back(
          {rank.id, rank.id.is_tree() ? keeper.id : contact->id, rank.startup, keeper});
  }
  orders.counts_transfers = parts_.spec.hang_timeout > 0s;
  for (const auto& [number, python] : node_.pythons) {
    if (python.ended_at) continue;
    // It may be stuck in an exit handler, or at work there.
    orders.counts_transfers |= python.failure && python.failure->is_uncaught;
    if (parts_.spec.memory.per_inner_rank && !python.loader_index && !python.is_loader_shell &&
        (!python.is_forked || MayBeRank(python)))
      ++orders.pythons;
  }
  memory_.Follow(std::move(orders));
}

void Observer::OnSamples(const MemorySampler::Samples& samples, News news) {
  for (Rank& rank : Snapshot().rows) {
    if (!samples.contains(rank.id.row)) continue;
    std::tie(rank.sample, rank.ram) = samples.at(rank.id.row);
    rank.activity.NoteOutput(rank.sample.written,
                             rank.id.is_tree() ? handlers_.bytes_teed(rank.id.slot) : 0,
                             Clock::now());
    rank.activity.Add(rank.sample);
  }
  if (node_.uses_torch() && !std::exchange(has_read_quota_, true)) node_.cpu_quota = ReadCpuQuota();
  handlers_.news(std::move(news));
}

void Observer::OnGpuNews(News news) {
  UnifiedGpuUse use;
  for (const GpuSample& gpu : node_.gpus.gpus) {
    for (const GpuUser& user : gpu.users) {
      use.by_all += user.used.value_or(0);
      if (user.owner) use.by_slot[user.owner->slot] += user.used.value_or(0);
    }
  }
  if (node_.gpus.has_unified_memory) memory_.NoteUnifiedGpuUse(std::move(use));
  handlers_.news(std::move(news));
}

}  // namespace rankrun
