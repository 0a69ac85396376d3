#include "supervisor/inspect/hang_watch.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/text.h"
#include "host/activity.h"

namespace rankrun {

RANKRUN_FIELDS(Pulse, stack, local_rank, still_for, busy, frozen, active_links, since_heartbeat)

namespace {

constexpr Duration kPatienceWithStragglers = 5min;
constexpr Duration kTimeToAnswer = 10s;

}  // namespace

HangWatch::HangWatch(EventLoop& loop, const JobSpec& spec, const Job& job,
                     const KeeperPool& keepers, const Monitor& monitor, StackDumper& dumper,
                     Survey& survey, Handlers handlers)
    : spec_(spec),
      job_(job),
      keepers_(keepers),
      monitor_(monitor),
      dumper_(dumper),
      survey_(survey),
      handlers_(std::move(handlers)),
      judge_(spec.hang_timeout),
      look_(loop, [this] { Look(); }),
      background_(loop) {
  survey.Offer("pulse", [this](const Survey::Reply& reply) {
    if (!asking_) asked_by_other_at_ = Clock::now();
    dumper_.Dump([this, reply, round = job_.state().round](const std::vector<RankStack>& stacks) {
      ReadHeartbeats([this, reply, round, stacks] {
        if (round == job_.state().round) reply(Encode(PulsesOf(stacks)));
      });
    });
  });
}

void HangWatch::BeginAttempt() {
  look_for_stragglers_at_.reset();
  heartbeats_.clear();
  StartAfresh();
  if (spec_.hang_timeout > 0s) look_.SetAfter(spec_.hang_timeout / 8);
}

void HangWatch::StartAfresh() {
  fresh_at_ = Clock::now();
  judge_.Reset();
}

bool HangWatch::IsRunning() const {
  return job_.has_ranks_running() && !job_.is_preflight() && !job_.attempt()->is_stopping() &&
         !job_.attempt()->recycle();
}

void HangWatch::Look() {
  if (!IsRunning()) return;
  look_.SetAfter(spec_.hang_timeout / 8);
  if (!asking_ && !is_reading_) ReadHeartbeats([this] { AskIfStill(); });
}

// While their disk does not answer, nothing is asked or told, and so no hang is declared.
void HangWatch::ReadHeartbeats(std::function<void()> then) {
  using Stamps = std::map<int, std::pair<time_t, long>>;
  std::vector<std::string> files(spec_.ranks);
  for (int rank = 0; rank < spec_.ranks; ++rank) files[rank] = handlers_.heartbeat_file_of(rank);
  is_reading_ = true;
  background_.Run<Stamps>([] { return false; },
                          [files = std::move(files)] {
                            Stamps stamps;
                            for (int rank = 0; rank < std::ssize(files); ++rank) {
                              struct stat file {};
                              if (stat(files[rank].c_str(), &file) == 0 && file.st_mtim.tv_sec != 0)
                                stamps[rank] = {file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
                            }
                            return stamps;
                          },
                          [this, then = std::move(then)](const std::optional<Stamps>& stamps) {
                            is_reading_ = false;
                            std::erase_if(heartbeats_, [&](const auto& entry) {
                              return !stamps->contains(entry.first);
                            });
                            // Only that the time has changed counts, so a step of the wall clock
                            // does no harm.
                            for (const auto& [rank, stamp] : *stamps) {
                              if (std::exchange(heartbeats_[rank].stamp, stamp) != stamp)
                                heartbeats_[rank].seen_at = Clock::now();
                            }
                            then();
                          });
}

void HangWatch::AskIfStill() {
  if (!IsRunning() || asking_) return;
  if (!HasReasonToAsk()) return judge_.Reset();
  asking_ = true;
  survey_.Ask("pulse", kTimeToAnswer, [this, fresh_at = fresh_at_](const Survey::Answers& answers) {
    asking_ = false;
    if (fresh_at == fresh_at_ && IsRunning()) Judge(answers);
  });
}

bool HangWatch::HasReasonToAsk() {
  const Duration timeout = spec_.hang_timeout;
  const Instant now = Clock::now();
  Duration still_for = Duration::max();
  bool has_heartbeats = false;
  for (int rank = 0; rank < spec_.ranks; ++rank) {
    if (!job_.attempt()->ranks()[rank].running()) continue;
    const std::optional<Duration> since_heartbeat = SinceHeartbeat(rank);
    if (since_heartbeat >= timeout) return true;
    has_heartbeats |= since_heartbeat.has_value();
    still_for = std::min(still_for, now - monitor_.ranks()[rank].active_at);
  }
  if (has_heartbeats || spec_.hang_needs_heartbeat || still_for == Duration::max()) return false;
  // One node's asking is enough. The later ones give the first time to do it.
  const Seat& seat = job_.seat();
  if (seat.node_rank == 0) return still_for >= timeout / 8;
  return now - asked_by_other_at_ > timeout / 2 &&
         still_for >= timeout / 2 + timeout / 2 / seat.nodes * seat.node_rank;
}

std::optional<Duration> HangWatch::SinceHeartbeat(int local_rank) const {
  const auto heartbeat = heartbeats_.find(local_rank);
  if (heartbeat == heartbeats_.end()) return std::nullopt;
  return Clock::now() - std::max(heartbeat->second.seen_at, fresh_at_);
}

std::vector<Pulse> HangWatch::PulsesOf(const std::vector<RankStack>& stacks) {
  const std::map<uint64_t, TcpConnection> connections = ListTcpConnections();
  std::vector<Pulse> pulses;
  for (const RankStack& stack : stacks) {
    const int rank = stack.rank - job_.seat().first_rank;
    const Monitor::Rank& seen = monitor_.ranks().at(rank);
    TrafficMeter& traffic = traffic_[rank];
    traffic.Look(keepers_.ProcessesOf(rank), connections, job_.plan().master_port,
                 spec_.hang_timeout / 2 + 2s);
    pulses.push_back({.stack = stack,
                      .local_rank = rank,
                      .still_for = Clock::now() - std::max(seen.active_at, traffic.worked_at()),
                      .busy = seen.busy(),
                      .frozen = stack.problem == kStopped || stack.problem == kStuckInKernel,
                      .active_links = traffic.active_links(),
                      .since_heartbeat = SinceHeartbeat(rank)});
  }
  return pulses;
}

void HangWatch::Judge(const Survey::Answers& answers) {
  // A node that does not answer is the rendezvous' business.
  if (std::ssize(answers) < job_.seat().nodes) return judge_.Reset();
  const auto pulses = Joined<Pulse>(answers);
  const std::optional<Cause> hang = judge_.Observe(pulses, Clock::now());
  if (!hang) return;
  std::vector<RankStack> stacks;
  stacks.reserve(pulses.size());
  for (const Pulse& pulse : pulses) stacks.push_back(pulse.stack);
  handlers_.hung(*hang, spec_.has_ranks ? FormatStackGroups(stacks) : FormatStack(stacks.at(0)));
}

void HangWatch::LookForStragglers() {
  if (!IsRunning()) return;
  const Duration patience = spec_.hang_timeout > 0s
                                ? std::min(spec_.hang_timeout / 2, kPatienceWithStragglers)
                                : kPatienceWithStragglers;
  const Instant now = Clock::now();
  const std::vector<RankHistory>& ranks = job_.attempt()->ranks();
  if (!job_.plan().is_finishing && std::ranges::all_of(ranks, &RankHistory::running)) return;
  if (!look_for_stragglers_at_) look_for_stragglers_at_ = now + patience;
  if (now < *look_for_stragglers_at_) return;
  look_for_stragglers_at_ = now + patience;
  survey_.Ask("vitals", kTimeToAnswer, [this, patience](const Survey::Answers& answers) {
    std::vector<RankVitals> running = Joined<RankVitals>(answers);
    std::erase_if(running, [](const RankVitals& rank) { return rank.exit_code.has_value(); });
    if (running.size() != 1 || !IsRunning()) return;
    look_for_stragglers_at_ = Instant::max();
    handlers_.say(fmt::format(
        "rank {} ({}, pid {}) is still running, and all its peers have exited 0, the first over {} "
        "ago; see where it is with rankrun stacks",
        running[0].rank, Printable(running[0].host), running[0].pid, FormatDuration(patience)));
  });
}

}  // namespace rankrun
