#include "supervisor/monitors/hang_monitor.h"

#include <sys/stat.h>

#include <algorithm>

#include "supervisor/nodes/sample_json.h"
#include "supervisor/report/hang_diagnosis.h"

namespace rankrun {

namespace {

constexpr Duration kPatienceWithLastRank = 5min;
constexpr Duration kTimeToAnswer = 10s;

}  // namespace

HangMonitor::HangMonitor(EventLoop& loop, const JobSpec& spec, const RunResources& resources,
                         const KeeperPool& keepers, ActivityMonitor& activity,
                         const CollectiveMonitor& collectives, ClusterQuery& query,
                         Console& console, OnHang on_hang)
    : timeout_(spec.hang_timeout),
      needs_heartbeat_(spec.hang_needs_heartbeat),
      resources_(resources),
      keepers_(keepers),
      activity_(activity),
      collectives_(collectives),
      query_(query),
      console_(console),
      on_hang_(std::move(on_hang)),
      look_(loop, [this] { Look(); }),
      background_(loop) {
  query.Offer("pulse", [this](const ClusterQuery::Reply& reply) {
    if (!is_asking_) asked_by_other_at_ = Clock::now();
    activity_.GetStacks([this, reply, round = start_.round](const auto& stacks) {
      ReadHeartbeats([this, reply, round, stacks] {
        if (round == start_.round) reply(Encode(Sample(stacks)));
      });
    });
  });
  query.Offer("last stacks", [this](const ClusterQuery::Reply& reply) {
    activity_.GetStacks([reply](const auto& stacks) { reply(Encode(StacksOf(stacks))); },
                        StackCollector::Fate::kEnding);
  });
}

void HangMonitor::BeginAttempt(const Attempt& attempt, const action::StartAttempt& start) {
  attempt_ = &attempt;
  start_ = start;
  look_for_last_rank_at_.reset();
  heartbeats_.clear();
  StartAfresh();
  if (timeout_ > 0s) look_.SetAfter(timeout_ / 8);
}

void HangMonitor::StartAfresh() {
  fresh_at_ = Clock::now();
  detector_.Reset();
}

void HangMonitor::Look() {
  if (!IsRunning()) return;
  look_.SetAfter(timeout_ / 8);
  if (!is_asking_ && !is_reading_) ReadHeartbeats([this] { AskIfStill(); });
}

// While their disk does not answer, nothing is asked or told, and so no hang is declared.
void HangMonitor::ReadHeartbeats(std::function<void()> then) {
  using Stamps = std::map<int, Stamp>;
  std::map<int, std::string> files;
  for (int rank = 0; rank < std::ssize(attempt_->ranks()); ++rank)
    files[rank] = resources_.HeartbeatFile(rank);
  const auto read = [files] {
    Stamps stamps;
    for (const auto& [rank, path] : files) {
      if (struct stat file{}; stat(path.c_str(), &file) == 0 && file.st_mtim.tv_sec != 0)
        stamps[rank] = {file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
    }
    return stamps;
  };
  const auto take = [this, then = std::move(then)](const std::optional<Stamps>& stamps) {
    is_reading_ = false;
    std::erase_if(heartbeats_, [&](const auto& entry) { return !stamps->contains(entry.first); });
    // Only that the time has changed counts, so a step of the wall clock does no harm.
    for (const auto& [rank, stamp] : *stamps) {
      if (std::exchange(heartbeats_[rank].stamp, stamp) != stamp)
        heartbeats_[rank].seen_at = Clock::now();
    }
    then();
  };
  is_reading_ = true;
  background_.Run<Stamps>([] { return false; }, read, take);
}

std::optional<Duration> HangMonitor::SinceHeartbeat(int local_rank) const {
  const auto heartbeat = heartbeats_.find(local_rank);
  if (heartbeat == heartbeats_.end()) return std::nullopt;
  return Clock::now() - std::max(heartbeat->second.seen_at, fresh_at_);
}

bool HangMonitor::HasReasonToAsk() const {
  const Instant now = Clock::now();
  std::optional<Instant> active_at;
  bool has_heartbeats = false;
  for (int rank = 0; rank < std::ssize(attempt_->ranks()); ++rank) {
    if (!attempt_->ranks()[rank].running()) continue;
    const std::optional<Duration> since_heartbeat = SinceHeartbeat(rank);
    if (since_heartbeat >= timeout_) return true;
    has_heartbeats |= since_heartbeat.has_value();
    active_at =
        std::max(active_at.value_or(Instant()), activity_.SlotTree(rank).activity.active_at());
  }
  for (const auto& [process, log] : collectives_.logs())
    active_at = active_at ? std::max(*active_at, log.counted_at()) : active_at;
  const Placement& placement = start_.placement;
  return !has_heartbeats && !needs_heartbeat_ && active_at &&
         now - *active_at >= StillnessToAsk(timeout_, placement.node_rank, placement.nodes,
                                            now - asked_by_other_at_);
}

void HangMonitor::AskIfStill() {
  if (!IsRunning() || is_asking_) return;
  if (!HasReasonToAsk()) return detector_.Reset();
  is_asking_ = true;
  query_.Ask("pulse", kTimeToAnswer, [this, fresh_at = fresh_at_](const auto& answers) {
    is_asking_ = false;
    if (fresh_at == fresh_at_ && IsRunning()) Judge(answers);
  });
}

std::vector<HangSample> HangMonitor::Sample(const std::vector<ActivityMonitor::Stack>& stacks) {
  const std::map<uint64_t, TcpConnection> connections = ListTcpConnections();
  std::vector<HangSample> samples;
  const bool some_are_busy =
      std::ranges::any_of(stacks, [](const auto& one) { return one.of.tree->activity.is_busy(); });
  for (const auto& [rank, stack, problem] : stacks) {
    ActivityTracker& activity = rank.tree->activity;
    // What the command does beside the ranks that it has started is progress too.
    const ActivityTracker& whole = activity_.SlotTree(rank.slot).activity;
    std::vector<Process> tree = keepers_.ProcessesOf(rank.slot);
    std::erase_if(tree, [&, own = rank.pid](const Process& process) {
      return process.id.pid != own && std::ranges::any_of(stacks, [&](const auto& one) {
               return one.of.pid == process.id.pid;
             });
    });
    const TrafficMeter::Traffic traffic =
        traffic_[rank.local_rank].Look(tree, connections, start_.master_port, timeout_ / 2 + 2s);
    activity.NoteTraffic(traffic.moved, traffic.over, Clock::now());
    const TallyLog* log = collectives_.LogOf(rank);
    samples.push_back(
        {.stack = stack,
         .local_rank = rank.local_rank,
         .still_for = Clock::now() -
                      std::max({activity.active_at(), activity.traffic_at(), whole.active_at(),
                                log != nullptr ? log->counted_at() : Instant()}),
         .busy = activity.is_busy() || (whole.is_busy() && !some_are_busy),
         .frozen = IsFrozen(problem),
         .keeps_gil = problem == StackProblem::kNoAnswer,
         .active_links = traffic.active_links,
         .since_heartbeat = SinceHeartbeat(rank.slot),
         .is_inner = rank.is_inner,
         .collectives = collectives_.StateOf(rank)});
  }
  return samples;
}

void HangMonitor::Judge(const ClusterQuery::Answers& answers) {
  // A node that does not answer is the rendezvous' business.
  if (query_.CountSilent(answers) > 0) return detector_.Reset();
  const auto samples = Joined<HangSample>(answers);
  const std::optional<Hang> hang = detector_.Observe(samples, Clock::now());
  if (!hang) return;
  const auto lacks_stack = [](const HangSample& one) {
    return one.keeps_gil || std::ranges::any_of(one.stack.loaders, [](const LoaderStack& loader) {
             return loader.frames.empty();
           });
  };
  std::ranges::any_of(samples, lacks_stack) ? EndWithLastStacks(samples)
                                            : on_hang_(*hang, StacksOf(samples));
}

// The job is ended whatever they show, so those that did not answer may be signalled for them.
void HangMonitor::EndWithLastStacks(std::vector<HangSample> samples) {
  is_asking_ = true;
  query_.Ask(
      "last stacks", kTimeToAnswer,
      [this, samples = std::move(samples), round = start_.round](const auto& answers) mutable {
        is_asking_ = false;
        if (round != start_.round || !IsRunning()) return;
        for (const RankStack& stack : Joined<RankStack>(answers)) {
          for (HangSample& sample : samples) {
            if (sample.stack.rank == stack.rank) sample.stack = stack;
          }
        }
        on_hang_(detector_.Explain(samples), StacksOf(samples));
      });
}

void HangMonitor::LookForLastRank(bool other_node_has_finished) {
  if (!IsRunning() ||
      (!other_node_has_finished && std::ranges::all_of(attempt_->ranks(), &RankHistory::running)))
    return;
  const Duration patience =
      timeout_ > 0s ? std::min(timeout_ / 2, kPatienceWithLastRank) : kPatienceWithLastRank;
  const Instant now = Clock::now();
  if (!look_for_last_rank_at_) look_for_last_rank_at_ = now + patience;
  if (now < *look_for_last_rank_at_) return;
  look_for_last_rank_at_ = now + patience;
  query_.Ask(kStatusTopic, kTimeToAnswer, [this, patience](const auto& answers) {
    std::vector<Json> running = Joined<Json>(answers);
    std::erase_if(running, [](const Json& rank) { return rank["state"] == Json("exited"); });
    if (running.size() != 1 || !IsRunning()) return;
    look_for_last_rank_at_ = Instant::max();
    const Json& last = running[0];
    console_.Say(DescribeLastRank(Decoded<int>(last["rank"]), Decoded<std::string>(last["host"]),
                                  Decoded<int>(last["pid"]), patience));
  });
}

}  // namespace rankrun
