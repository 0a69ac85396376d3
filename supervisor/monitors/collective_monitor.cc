#include "supervisor/monitors/collective_monitor.h"

#include <algorithm>

#include "host/net/net.h"
#include "supervisor/agents/tally_message.h"
#include "supervisor/policy/root_cause.h"
#include "supervisor/report/stack_format.h"

namespace rankrun {

namespace {

constexpr Duration kSilence = 2s;
constexpr Duration kLately = 30s;

}  // namespace

CollectiveMonitor::CollectiveMonitor(EventLoop& loop, AgentServer& agents,
                                     const KeeperPool& keepers, ActivityMonitor& activity)
    : agents_(agents), activity_(activity), collector_(loop, agents, keepers) {
  agents.AddListener([this](const PythonProcess& process, const AgentMessage& message) {
    OnMessage(process, message);
  });
}

void CollectiveMonitor::BeginAttempt() {
  logs_.clear();
  loaders_.clear();
}

void CollectiveMonitor::OnResumed() {
  for (auto& [number, log] : logs_) log.NoteResumed();
}

void CollectiveMonitor::OnMessage(const PythonProcess& process, const AgentMessage& message) {
  if (message.kind == "joined" && process.group.world_size > 1) {
    agents_.Ask(process.number, "watch");
    std::erase_if(logs_, [&](const auto& log) { return !agents_.processes().contains(log.first); });
    logs_.try_emplace(process.number);
    world_size_ = process.group.world_size;
  } else if (message.kind == "tally" && logs_.contains(process.number)) {
    TallyLog& log = logs_.at(process.number);
    log.Add(TallyIn(message, Clock::now()));
    const std::vector<int64_t> awaited = WaitsForLoader(log.latest().stack)
                                             ? agents_.LoadersOf(process.number)
                                             : std::vector<int64_t>();
    std::erase_if(loaders_, [&](const auto& entry) {
      return entry.second.rank_process == process.number &&
             std::ranges::count(awaited, entry.first) == 0;
    });
    for (const int64_t loader : awaited) {
      loaders_.try_emplace(loader, Loader{process.number, Clock::now()});
      agents_.Ask(loader, "stack");
    }
  } else if (message.kind == "stack" && loaders_.contains(process.number)) {
    Loader& loader = loaders_.at(process.number);
    loader.heard_at = Clock::now();
    loader.stack = LoaderStackOf({StackIn(message), StackProblem::kNone, process.pid});
  }
}

std::vector<LoaderStack> CollectiveMonitor::LoadersOf(int64_t rank_process) const {
  std::vector<LoaderStack> stacks;
  for (const auto& [number, loader] : loaders_) {
    if (loader.rank_process == rank_process && loader.stack) stacks.push_back(*loader.stack);
  }
  return stacks;
}

const TallyLog* CollectiveMonitor::LogOf(const ActivityMonitor::Rank& rank) const {
  const auto log = logs_.find(rank.process);
  return log == logs_.end() || log->second.latest().at == Instant() ? nullptr : &log->second;
}

bool CollectiveMonitor::IsSilent(const ActivityMonitor::Rank& rank) const {
  const TallyLog* log = LogOf(rank);
  const auto process = agents_.processes().find(rank.process);
  return rank.is_running && process != agents_.processes().end() && !process->second.ended_at &&
         !process->second.has_finished &&
         (log == nullptr || Clock::now() - log->latest().at > kSilence);
}

std::optional<CollectiveState> CollectiveMonitor::StateOf(const ActivityMonitor::Rank& rank) const {
  const TallyLog* log = LogOf(rank);
  if (log == nullptr && logs_.contains(rank.process) && IsSilent(rank))
    return CollectiveState{.is_silent = true};
  if (log == nullptr) return std::nullopt;
  CollectiveState state = log->latest().state;
  const Duration age = Clock::now() - log->latest().at;
  if (IsSilent(rank))
    return CollectiveState{
        .counts = state.counts, .still_for = state.still_for + age, .is_silent = true};
  if (!log->latest().stack.empty() && rank.is_running) {
    state.still_for += age;
    state.stayed_for += state.stayed_for > 1s ? age : 0s;
  }
  return state;
}

HangSample CollectiveMonitor::SampleOf(const ActivityMonitor::Rank& rank) const {
  using enum HangSample::Fate;
  HangSample sample{.stack = {rank.rank, HostName(), rank.pid},
                    .local_rank = rank.local_rank,
                    .is_inner = rank.is_inner,
                    .collectives = StateOf(rank)};
  if (rank.exit_code == 0) sample.fate = kFinished;
  const auto found = agents_.processes().find(rank.process);
  const TallyLog* log = LogOf(rank);
  if (found == agents_.processes().end() || log == nullptr) {
    sample.stack.problem = sample.fate == kFinished             ? "it has come to its end"
                           : found == agents_.processes().end() ? Describe(StackProblem::kNoHook)
                                                                : "its agent has sent none";
    return sample;
  }
  const PythonProcess& process = found->second;
  const Tally* tally = &log->latest();
  if (const auto& failure = process.failure; failure && !failure->traceback.empty()) {
    const bool timed_out = IsCollectiveTimeout(failure->traceback);
    const bool is_victim = BlamesPeer({.traceback = failure->traceback});
    sample.fate = timed_out ? kTimedOut : is_victim ? kRunning : kFailed;
    if (const auto& wait = log->last_wait();
        wait && is_victim && (timed_out || failure->at - wait->at < kSilence)) {
      tally = &*wait;
      sample.collectives = wait->state;
      if (failure->at - wait->at < kSilence)
        sample.collectives->stayed_for += failure->at - wait->at;
    }
  } else if (process.has_finished && !process.failure) {
    sample.fate = kFinished;
  }
  // The tally after its last collective may still tell of the step that led there.
  sample.works =
      Clock::now() - log->worked_at() < kLately && log->worked_at() > log->counted_at() + 1500ms;
  if (sample.fate != kFinished) sample.stack.frames = tally->stack;
  sample.stack.problem =
      sample.fate == kFinished ? "it has come to its end" : "it keeps entering collectives";
  sample.stack.loaders = LoadersOf(rank.process);
  return sample;
}

CollectiveMonitor::Samples CollectiveMonitor::Sample() {
  agents_.Drain();
  Samples samples;
  for (const ActivityMonitor::Rank& rank : activity_.Ranks()) samples.push_back(SampleOf(rank));
  return samples;
}

void CollectiveMonitor::SampleAfresh(StackCollector::Fate fate, std::function<void(Samples)> then) {
  const Samples samples = Sample();
  const std::vector<ActivityMonitor::Rank> ranks = activity_.Ranks();
  std::vector<int64_t> silent;
  for (const ActivityMonitor::Rank& rank : ranks) {
    if (IsSilent(rank)) silent.push_back(rank.process);
  }
  for (const auto& [number, loader] : loaders_) {
    if (Clock::now() - loader.heard_at > kSilence) silent.push_back(number);
  }
  const auto finish = [this, ranks, fresh = samples,
                       then = std::move(then)](StackCollector::Stacks stacks) mutable {
    for (auto& [number, loader] : loaders_) {
      if (stacks.contains(number)) loader.stack = LoaderStackOf(stacks.at(number));
    }
    for (size_t at = 0; at < ranks.size(); ++at) {
      if (WaitsForLoader(fresh[at].stack.frames))
        fresh[at].stack.loaders = LoadersOf(ranks[at].process);
      if (!stacks.contains(ranks[at].process)) continue;
      StackCollector::Stack& stack = stacks.at(ranks[at].process);
      fresh[at].frozen = IsFrozen(stack.problem);
      fresh[at].stack.problem = Describe(stack.problem);
      fresh[at].stack.frames = std::move(stack.frames);
    }
    then(fresh);
  };
  collector_.Collect(silent, fate, finish);
}

}  // namespace rankrun
