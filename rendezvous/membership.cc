#include "rendezvous/membership.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {
namespace {

std::string FormatRange(int min, int max) {
  return min == max ? std::to_string(min) : fmt::format("{}:{}", min, max);
}

bool ComesBefore(const Candidate& a, const Candidate& b) {
  const auto precedence = [](const Candidate& one) {
    return std::tuple(one.info->node_rank, !one.info->location.hosts, one.last_rank != 0);
  };
  if (precedence(a) != precedence(b)) return precedence(a) < precedence(b);
  if (NaturalLess(a.info->host, b.info->host)) return true;
  if (NaturalLess(b.info->host, a.info->host)) return false;
  if (NaturalLess(a.info->location.address, b.info->location.address)) return true;
  if (NaturalLess(b.info->location.address, a.info->location.address)) return false;
  return a.arrival < b.arrival;
}

}  // namespace

std::string ObjectionTo(const NodeInfo& node, const Quorum& quorum) {
  if (node.min_nodes != quorum.min || node.max_nodes != quorum.max) {
    return fmt::format("it has --nnodes {} and the job has {}; give every node the same",
                       FormatRange(node.min_nodes, node.max_nodes),
                       FormatRange(quorum.min, quorum.max));
  }
  if (node.preflight != quorum.preflight)
    return "only some nodes have a preflight; give it to all or none";
  const int node_rank = node.node_rank.value_or(0);
  if (node_rank < 0 || node_rank >= quorum.max) {
    return fmt::format("--node-rank {} is impossible; use 0 to {}", node_rank, quorum.max - 1);
  }
  if (node.ranks < 1 || node.ranks > kMostLocalRanks) {
    return fmt::format("it has {} ranks; use 1 to {}", node.ranks, kMostLocalRanks);
  }
  return {};
}

std::vector<Candidate> LineUp(std::vector<Candidate> candidates, int most) {
  std::ranges::sort(candidates, {}, [](const Candidate& one) {
    return std::tuple(!one.info->location.hosts, !one.last_rank, one.arrival);
  });
  if (std::ssize(candidates) > most) candidates.resize(most);

  std::ranges::sort(candidates, ComesBefore);
  const auto first_numbered = std::ranges::find_if(
      candidates, [](const Candidate& one) { return one.info->node_rank.has_value(); });
  std::vector<Candidate> lineup;
  auto numbered = first_numbered;
  for (auto other = candidates.begin(); lineup.size() < candidates.size();) {
    const bool is_due = numbered != candidates.end() &&
                        numbered->info->node_rank <= static_cast<int>(lineup.size());
    lineup.push_back(is_due || other == first_numbered ? *numbered++ : *other++);
  }
  return lineup;
}

std::vector<Placement> PlacementsFor(const std::vector<Candidate>& lineup) {
  std::vector<Placement> placements;
  int world_size = 0;
  std::map<std::string_view, int> role_sizes;
  for (const Candidate& node : lineup) {
    int& role_size = role_sizes[node.info->role];
    placements.push_back({.node_rank = static_cast<int>(placements.size()),
                          .nodes = static_cast<int>(lineup.size()),
                          .first_rank = world_size,
                          .first_role_rank = role_size});
    world_size += node.info->ranks;
    role_size += node.info->ranks;
  }
  for (Placement& placement : placements) {
    placement.world_size = world_size;
    placement.role_size = role_sizes[lineup[placement.node_rank].info->role];
  }
  return placements;
}

std::string AddressOfFirst(const std::vector<Candidate>& lineup) {
  const NodeInfo& first = *lineup.at(0).info;
  const auto is_outward = [](const std::string& host) {
    return !host.empty() && !IsLoopback(host);
  };
  if (!first.given_address.empty()) return first.given_address;
  if (is_outward(first.location.address)) return first.location.address;
  // It is on the endpoint's machine, so what reached the endpoint reaches it.
  for (const Candidate& node : lineup) {
    if (is_outward(node.info->location.reached)) return node.info->location.reached;
  }
  // Each node may have an etcd or a proxy of its own on loopback.
  const bool spans_machines = std::ranges::any_of(lineup, [&](const Candidate& node) {
    return node.info->location.outward != first.location.outward;
  });
  return spans_machines && is_outward(first.location.outward) ? first.location.outward
                                                              : "127.0.0.1";
}

std::string DescribeAttendance(const std::vector<Candidate>& present, const Quorum& quorum) {
  std::set<int> missing;
  for (int rank = 0; rank < quorum.max; ++rank) missing.insert(missing.end(), rank);
  std::vector<std::string> hosts;
  bool all_numbered = true;
  for (const Candidate& node : LineUp(present, quorum.max)) {
    hosts.push_back(Printable(node.info->host));
    all_numbered &= node.info->node_rank && missing.erase(*node.info->node_rank) > 0;
  }
  std::string text =
      fmt::format("{} of {} nodes {} joined ({})", hosts.size(),
                  quorum.elastic() ? fmt::format("{} to {}", quorum.min, quorum.max)
                                   : std::to_string(quorum.max),
                  hosts.size() == 1 ? "has" : "have", JoinSome(hosts, hosts.size(), 8));
  if (all_numbered && !missing.empty()) {
    return fmt::format("{}; missing: node rank{} {}", text, missing.size() > 1 ? "s" : "",
                       FormatRanges(missing, 16));
  }
  const int lacking = quorum.min - static_cast<int>(hosts.size());
  return lacking > 0 ? fmt::format("{}; missing: {} more", text, lacking) : text;
}

}  // namespace rankrun
