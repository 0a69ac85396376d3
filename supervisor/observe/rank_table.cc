#include "supervisor/observe/rank_table.h"

namespace rankrun {

namespace {

// A command that goes on for longer than this after its ranks can leak or hang by itself.
constexpr Duration kTimeToFollowRanks = 5s;

int RankNumberOf(const PythonProcess& process) {
  if (process.variables.rank && process.variables.rank != process.inherited.rank)
    return *process.variables.rank;
  const std::optional<int> local =
      process.spawn_index ? process.spawn_index : process.variables.local_rank;
  // A number below its local one is a mistake of the script's, which another rank has too.
  return HasGroup(process) && process.group.rank >= local.value_or(0) ? *process.group.rank
                                                                      : local.value_or(0);
}

bool IsBelow(const PythonProcess& process, int64_t ancestor, const PythonProcesses& all) {
  auto above = all.find(process.parent);
  while (above != all.end() && above->first != ancestor) above = all.find(above->second.parent);
  return above != all.end();
}

bool GivesWayTo(const PythonProcess& one, const PythonProcess& other, const PythonProcesses& all) {
  const bool is_same_rank = RankNumberOf(one) == RankNumberOf(other);
  if (one.ended_at && other.number > one.number && is_same_rank && !IsBelow(other, one.number, all))
    return true;
  // What a rank starts is its helper, unless it is a peer. What starts ranks is their launcher.
  if (IsBelow(one, other.number, all))
    return HasGroup(other) && (is_same_rank || !HasOwnVariables(one) || one.spawn_index);
  return is_same_rank && !HasGroup(one) && IsBelow(other, one.number, all);
}

// `accelerate launch` gives a single process no rank, and nor does a user's own wrapper in Python.
std::vector<InnerRank> SoleTrainer(const PythonProcesses& processes) {
  const PythonProcess* sole = nullptr;
  for (const auto& [number, process] : processes) {
    if (!process.has_steps) continue;
    if (process.parent == 0) return {};
    if (process.ended_at && !FailedAt(process, false)) continue;
    if (sole != nullptr && !sole->ended_at && !process.ended_at) return {};
    if (sole == nullptr || sole->ended_at) sole = &process;
  }
  if (sole == nullptr) return {};
  return {{sole->variables.rank.value_or(0), 0, sole->number}};
}

// Whether it is to be taken for the slot's rank: the one with a group, or else the latest at the
// top.
bool Outranks(const PythonProcess& process, const PythonProcess* main) {
  const auto order = [](const PythonProcess& one) {
    return std::pair(!one.ended_at, one.group.joins > 0);
  };
  if (process.parent != 0 &&
      (process.group.joins == 0 || (main != nullptr && main->group.joins > 0)))
    return false;
  return main == nullptr || order(process) >= order(*main);
}

}  // namespace

std::vector<InnerRank> FindInnerRanks(const PythonProcesses& processes) {
  std::vector<const PythonProcess*> candidates;
  for (const auto& [number, process] : processes) {
    if (MayBeRank(process) && candidates.size() < 2 * kMostInnerRanks)
      candidates.push_back(&process);
  }
  if (candidates.empty()) return SoleTrainer(processes);
  std::vector<InnerRank> ranks;
  std::set<int> taken;
  for (const PythonProcess* one : candidates) {
    const auto wins = [&](const PythonProcess* other) {
      return other != one && GivesWayTo(*one, *other, processes);
    };
    if (ranks.size() == kMostInnerRanks || std::ranges::any_of(candidates, wins)) continue;
    int local = one->spawn_index.value_or(one->variables.local_rank.value_or(RankNumberOf(*one)));
    while (!taken.insert(local).second) ++local;
    ranks.push_back({RankNumberOf(*one), local, one->number});
  }
  if (ranks.size() == 1 && processes.at(ranks[0].python).parent == 0) return {};
  std::ranges::stable_sort(ranks, {}, &InnerRank::rank);
  return ranks;
}

void UpdateRanks(const std::vector<RankHistory>& trees, const std::vector<InnerRank>& inner,
                 const std::map<int, Startup>& startups, Instant now, NodeSnapshot& node) {
  node.slots = static_cast<int>(trees.size());
  if (node.rows.empty()) node.rows.assign(node.slots, {.activity = ActivityTracker(now)});
  for (const RankHistory& tree : trees) {
    Rank& rank = node.rows[tree.id.slot];
    rank.id = tree.id;
    rank.python = 0;
    if (const auto startup = startups.find(tree.id.slot); startup != startups.end())
      rank.startup = startup->second;
    rank.is_running = tree.running();
    rank.is_gone = tree.tree_empty;
    if (tree.end) rank.exit_code = tree.end->status.shell_code();
  }
  for (const auto& [number, process] : node.pythons) {
    if (int64_t& main = node.rows.at(process.slot).python; Outranks(process, node.Python(main)))
      main = number;
  }
  const std::vector<Rank> before(node.rows.begin() + node.slots, node.rows.end());
  node.rows.resize(node.slots);
  node.counts_trees = true;
  for (const InnerRank& one : inner) {
    const PythonProcess& process = node.pythons.at(one.python);
    const auto old = std::ranges::find(before, one.python, &Rank::python);
    Rank& rank = node.rows.emplace_back(
        old != before.end() ? *old : Rank{.python = one.python, .activity = ActivityTracker(now)});
    const Rank& command = node.rows[0];
    rank.id = {one.rank,        one.local_rank,  0,          node.slots + one.local_rank,
               command.id.node, command.id.host, process.pid};
    rank.startup = command.startup;
    rank.is_gone = process.ended_at || node.attempt.is_over;
    rank.is_running = !rank.is_gone;
    rank.exit_code = process.status ? std::optional(process.status->shell_code()) : std::nullopt;
    node.counts_trees &=
        process.ended_at && now - *process.ended_at > kTimeToFollowRanks && !node.attempt.is_over;
  }
}

}  // namespace rankrun
