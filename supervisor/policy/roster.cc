#include "supervisor/policy/roster.h"

#include <algorithm>

#include "base/text.h"

namespace rankrun {

Roster::Roster(const Quorum& quorum, const NodeStatuses& inherited) : quorum_(quorum) {
  for (const auto& [id, status] : inherited) {
    entries_[id] = {.status = status, .admitted = status.placement && status.refusal.empty()};
  }
}

void Roster::NoteState(const NodeId& id, NodeState state, Instant now) {
  Entry& entry = entries_[id];
  if (!entry.state) {
    entry.arrival = ++arrivals_;
    entry.arrived_at = now;
  }
  entry.status.host = state.info.host;
  if (!state.exclusion.empty()) entry.status.exclusion = state.exclusion;
  entry.state = std::move(state);
}

void Roster::Lose(const NodeId& id, std::string why, Instant last_known_at) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  found->second.state.reset();
  found->second.loss = std::move(why);
  found->second.last_known_at = last_known_at;
}

std::optional<Instant> Roster::Review(bool job_has_begun, Instant now) {
  std::map<int64_t, Entry*> newcomers;
  for (auto& [id, entry] : entries_) {
    if (entry.state && !entry.admitted && entry.status.refusal.empty()) {
      newcomers[entry.arrival] = &entry;
    }
  }
  if (newcomers.empty()) return std::nullopt;
  std::map<int, const Entry*> by_node_rank;
  for (const auto& [id, entry] : entries_) {
    if (entry.available() && entry.state->info.node_rank) {
      by_node_rank[*entry.state->info.node_rank] = &entry;
    }
  }

  std::optional<Instant> again_at;
  for (const auto& [arrival, entry] : newcomers) {
    const NodeInfo& info = entry->state->info;
    std::string& refusal = entry->status.refusal = ObjectionTo(info, quorum_);
    if (!refusal.empty()) continue;
    const Entry* holder = quorum_.needs_node_ranks && info.node_rank
                              ? by_node_rank.try_emplace(*info.node_rank, entry).first->second
                              : entry;
    const Instant patience_ends_at = entry->arrived_at + quorum_.silence + 3s;
    if (holder == entry) {
      entry->admitted = true;
    } else if (job_has_begun && now < patience_ends_at) {
      again_at = std::min(again_at.value_or(patience_ends_at), patience_ends_at);
    } else {
      refusal = fmt::format("node rank {} is taken by {}; give each node its own --node-rank",
                            *info.node_rank, Printable(holder->status.host));
    }
  }
  return again_at;
}

void Roster::ApplyExclusions(const std::vector<BadNode>& exclusions) {
  for (const BadNode& exclusion : exclusions) {
    for (auto& [id, entry] : entries_) {
      if (!exclusion.has_namesakes && entry.status.host == exclusion.host &&
          !entry.status.placement)
        entry.status.exclusion = exclusion.why;
    }
  }
}

// It must have taken part in the latest round, or it would not hear how that went.
void Roster::AppointSpeaker() {
  std::vector<Entry*> present;
  for (auto& [id, entry] : entries_) {
    entry.status.is_deputy = false;
    if (entry.state && entry.admitted && !entry.status.has_left) {
      present.push_back(&entry);
    } else {
      entry.status.speaks_for_job = false;
    }
  }
  std::ranges::sort(present, {}, [](const Entry* entry) {
    const NodeStatus& status = entry->status;
    const bool stays = status.speaks_for_job && status.placement;
    return std::tuple(!stays, -entry->state->round, !status.speaks_for_job, entry->arrival);
  });
  for (Entry* entry : present) entry->status.speaks_for_job = entry == present[0];
  if (present.size() > 1) present[1]->status.is_deputy = present[0]->state->info.location.hosts;
}

void Roster::Prune() {
  std::erase_if(entries_,
                [](const auto& one) { return !one.second.state && !one.second.is_placed(); });
}

std::vector<Candidate> Roster::Candidates() const {
  std::vector<Candidate> candidates;
  for (const auto& [id, entry] : entries_) {
    if (!entry.available()) continue;
    const std::optional<Placement>& placement = entry.status.placement;
    candidates.push_back({id, &entry.state->info, entry.arrival,
                          placement ? std::optional(placement->node_rank) : std::nullopt});
  }
  return candidates;
}

int Roster::CountAvailable() const {
  return static_cast<int>(
      std::ranges::count_if(entries_, [](const auto& one) { return one.second.available(); }));
}

std::pair<std::string, std::string> Roster::AssignPlacements() {
  const std::vector<Candidate> lineup = LineUp(Candidates(), quorum_.max);
  for (auto& [id, entry] : entries_) entry.status.placement.reset();
  for (const Placement& placement : PlacementsFor(lineup)) {
    NodeStatus& status = entries_.at(lineup[placement.node_rank].id).status;
    status.placement = placement;
    status.is_spare = false;
  }
  const NodeInfo& first = *lineup.at(0).info;
  return {AddressOfFirst(lineup), first.given_address.empty() ? first.host : ""};
}

NodeStatuses Roster::statuses() const {
  NodeStatuses statuses;
  for (const auto& [id, entry] : entries_) statuses.emplace_hint(statuses.end(), id, entry.status);
  return statuses;
}

}  // namespace rankrun
