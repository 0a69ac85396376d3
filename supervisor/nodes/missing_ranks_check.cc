#include "supervisor/nodes/missing_ranks_check.h"

#include <algorithm>

#include "base/json_fields.h"
#include "base/text.h"
#include "host/kernel_features.h"
#include "host/net/net.h"
#include "host/process/activity.h"

namespace rankrun {

MissingRanksCheck::MissingRanksCheck(EventLoop& loop, const JobSpec& spec, const RankStore& store,
                                     const KeeperPool& keepers, ClusterQuery& query,
                                     Console& console)
    : spec_(spec),
      store_(store),
      keepers_(keepers),
      query_(query),
      console_(console),
      look_(loop, [this] { Look(); }) {
  query.Offer("absent", [this](const ClusterQuery::Reply& reply) { reply(ListAbsent()); });
}

void MissingRanksCheck::BeginAttempt(const Attempt& attempt, const action::StartAttempt& start) {
  attempt_ = &attempt;
  start_ = start;
  first_arrival_at_.reset();
  patience_ = spec_.arrival_warning;
  const bool applies = store_.server() != nullptr && start_.placement.node_rank == 0 &&
                       start_.placement.world_size > 1 && patience_ > 0s;
  applies ? look_.SetAfter(patience_ / 8) : look_.Cancel();
}

void MissingRanksCheck::Look() {
  const StoreServer& store = *store_.server();
  if (attempt_->is_stopping()) return;
  // A rank may connect more than once, so the count alone does not show that all have.
  if (store.arrivals() >= start_.placement.world_size && !store.has_waiting_clients()) return;
  const Instant now = Clock::now();
  if (store.arrivals() > 0 && !first_arrival_at_) first_arrival_at_ = now;
  if (!first_arrival_at_ || now < *first_arrival_at_ + patience_) {
    return look_.SetAfter(spec_.arrival_warning / 8);
  }
  query_.Ask("absent", 5s, [this, round = start_.round](const ClusterQuery::Answers& answers) {
    if (round == start_.round && !attempt_->over()) Report(answers);
  });
}

Json MissingRanksCheck::ListAbsent() const {
  std::map<uint64_t, TcpConnection> connections = ListTcpConnections();
  std::erase_if(connections,
                [&](const auto& entry) { return entry.second.remote_port != start_.master_port; });
  std::vector<int> absent;
  for (int rank = 0; rank < spec_.ranks && KernelCountsTcpTraffic(); ++rank) {
    const auto is_connected = [&](const Process& process) {
      return process.hidden() ||
             std::ranges::any_of(SocketsOf(process.id.pid),
                                 [&](uint64_t inode) { return connections.contains(inode); });
    };
    if (std::ranges::none_of(keepers_.ProcessesOf(rank), is_connected)) {
      absent.push_back(start_.placement.first_rank + rank);
    }
  }
  return Json::Object{{"host", HostName()}, {"ranks", Encode(absent)}};
}

void MissingRanksCheck::Report(const ClusterQuery::Answers& answers) {
  std::vector<std::string> groups;
  int64_t absent = 0;
  for (const auto& [node_rank, answer] : answers) {
    const auto ranks = Decoded<std::vector<int>>(answer["ranks"]);
    if (ranks.empty()) continue;
    absent += std::ssize(ranks);
    groups.push_back(fmt::format("rank{} {} ({})", ranks.size() > 1 ? "s" : "",
                                 FormatRanges({ranks.begin(), ranks.end()}, 8),
                                 Printable(answer["host"].text().value_or(""))));
  }
  const int world_size = start_.placement.world_size;
  if (absent == 0 || absent >= world_size) return;
  const std::string message = fmt::format(
      "training has not started: {} of {} ranks reached init_process_group, the first {} ago"
      "\n  missing  {}\n  try      see what they are doing, and that they can reach {}",
      world_size - absent, world_size, FormatDuration(Clock::now() - *first_arrival_at_),
      JoinSome(groups, groups.size(), 8),
      FormatEndpoint(spec_.store.host.empty() ? start_.master_address : spec_.store.host,
                     start_.master_port));
  console_.Say(message);
  query_.SayOnOtherNodes(message);
  patience_ = std::min<Duration>(4 * patience_, 24h * 365);
  look_.SetAt(*first_arrival_at_ + patience_);
}

}  // namespace rankrun
