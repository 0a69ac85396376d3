#include "supervisor/diagnose/progress/group.h"

namespace rankrun {

namespace {

// The script may be about to serve that port by itself.
constexpr Duration kBeforeServingOwnPort = 1s;
// Wrong rank numbers are reported after this long, without waiting for PyTorch's timeout.
constexpr Duration kBeforeDiagnosing = 5s;
constexpr size_t kMostGroupPlaces = 4;

using GroupSamples = std::vector<GroupSample>;
using Stage = GroupState::Stage;
using GroupTest = std::function<bool(const GroupSample&)>;

std::set<int> RanksWhere(const GroupSamples& samples, const GroupTest& test) {
  std::set<int> ranks;
  for (const GroupSample& sample : samples) {
    if (test(sample)) ranks.insert(sample.id.rank);
  }
  return ranks;
}

// Loopback means another machine on each host.
bool ShareStore(const GroupSample& a, const GroupSample& b) {
  return a.group.port == b.group.port && a.group.address == b.group.address &&
         (!a.group.address_is_loopback || a.id.host == b.id.host);
}

std::optional<GroupProblem> FindMistake(const GroupSamples& samples, const GroupSamples& forming,
                                        const GroupSetting& setting) {
  using enum GroupProblem::Kind;
  for (const GroupSample& one : forming) {
    if (!one.group.rank || one.group.rank == one.id.rank) continue;
    const std::set<int> twins = RanksWhere(forming, [&](const GroupSample& other) {
      return ShareStore(one, other) && other.group.rank == one.group.rank;
    });
    if (twins.size() > 1) return GroupProblem{kSameNumber, one, twins};
  }
  const GroupSample& first = forming[0];
  const auto odd = std::ranges::find_if(forming, [&](const GroupSample& other) {
    return ShareStore(first, other) && other.group.world_size != first.group.world_size;
  });
  if (odd != forming.end()) {
    const GroupSample& wrong = odd->group.world_size == std::ssize(samples) ? first : *odd;
    return GroupProblem{kSizesDiffer, wrong, RanksWhere(forming, [&](const GroupSample& one) {
                          return one.group.world_size == wrong.group.world_size;
                        })};
  }
  if (setting.has_all_ranks && forming.size() == samples.size() &&
      first.group.world_size > std::ssize(samples) && first.group.port == setting.served_port)
    return GroupProblem{kTooFewRanks, first, RanksWhere(samples, [](const auto&) { return true; })};
  return std::nullopt;
}

int MostJoins(const GroupSamples& samples) {
  int joins = 0;
  for (const GroupSample& one : samples)
    joins = std::max(joins, one.group.is_forming() ? one.group.joins : 0);
  return joins;
}

std::vector<GroupPlace> PlacesOf(const GroupSamples& samples) {
  using enum GroupPlace::Kind;
  const int joins = MostJoins(samples);
  std::map<std::tuple<GroupPlace::Kind, std::string, int>, GroupPlace> by_place;
  for (const auto& [id, group, has_agent, has_ended, is_at_store] : samples) {
    const GroupPlace::Kind kind = !has_agent            ? kNotSeen
                                  : group.joins < joins ? (has_ended ? kEnded : kNotBegun)
                                  : group.stage == Stage::kDialling   ? kDialling
                                  : group.stage == Stage::kConnecting ? kAtStore
                                                                      : kJoined;
    const auto key = kind == kDialling ? std::tuple(kind, group.address, group.port)
                                       : std::tuple(kind, std::string(), 0);
    GroupPlace& place = by_place.try_emplace(key, GroupPlace{kind, group}).first->second;
    place.ranks.insert(id.rank);
    place.hosts.insert(id.host);
  }
  std::vector<GroupPlace> places;
  for (auto& [key, place] : by_place) {
    if (places.size() < kMostGroupPlaces) places.push_back(std::move(place));
  }
  return places;
}

std::optional<GroupProblem> FindProblem(const GroupSamples& samples, const GroupSetting& setting) {
  using enum GroupProblem::Kind;
  GroupSamples forming = samples;
  std::erase_if(forming, [](const GroupSample& one) {
    return !one.group.is_forming() || one.group.world_size < 2;
  });
  if (forming.empty()) return std::nullopt;
  if (auto mistake = FindMistake(samples, forming, setting)) return mistake;

  const auto about = [&](GroupProblem::Kind kind,
                         const GroupTest& test) -> std::optional<GroupProblem> {
    const auto example = std::ranges::find_if(samples, test);
    if (example == samples.end()) return std::nullopt;
    return GroupProblem{kind, *example, RanksWhere(samples, test)};
  };
  const auto dials = [](const GroupSample& one) {
    return one.group.stage == Stage::kDialling && one.group.port != 0;
  };
  const GroupSample& first = forming[0];
  const int joins = MostJoins(samples);
  const bool is_nobodys =
      setting.has_all_ranks && std::ranges::all_of(forming, [&](const GroupSample& one) {
        return dials(one) && !one.group.address_is_own;
      });
  const std::pair<GroupProblem::Kind, GroupTest> tests[] = {
      {kUnknownHost, [&](auto& one) { return dials(one) && !one.group.address_is_known; }},
      {kForeignAddress, [&](auto& one) { return dials(one) && is_nobodys; }},
      {kLoopbackStore,
       [&](auto& one) {
         return dials(one) && one.group.address_is_loopback && one.id.host != samples[0].id.host;
       }},
      {kStoresDiffer,
       [&](auto& one) { return one.group.is_forming() && one.group.port != first.group.port; }},
      // It has the addresses from the last time, and a rank that is late has yet to replace its
      // own.
      {kMadeAgain,
       [&](auto& one) {
         return one.group.stage == Stage::kConnecting && one.group.joins > 1 &&
                one.group.expects_server && one.group.port == setting.served_port &&
                !std::ranges::any_of(samples, [&](auto& other) {
                  return other.has_ended && !other.group.is_forming();
                });
       }},
      {kAbsentRanks, [&](auto& one) { return one.has_agent && one.group.joins < joins; }},
      {kUnservedPort,
       [&](auto& one) {
         return dials(one) && one.group.expects_server && one.group.port != setting.served_port;
       }},
      {kStoreUnreachable, [&](auto& one) { return dials(one) && !one.group.address_is_own; }}};
  for (const auto& [kind, test] : tests) {
    if (auto problem = about(kind, test)) return problem;
  }
  return GroupProblem{kUnexplained, first};
}

}  // namespace

std::optional<GroupProblem> DiagnoseGroup(const GroupSamples& samples,
                                          const GroupSetting& setting) {
  std::optional<GroupProblem> problem = FindProblem(samples, setting);
  if (!problem) return problem;
  problem->places = PlacesOf(samples);
  problem->served_port = setting.served_port;
  problem->has_many_hosts = std::ranges::any_of(
      samples, [&](const GroupSample& one) { return one.id.host != samples[0].id.host; });
  return problem;
}

std::optional<GroupProblem> DiagnoseGroup(const Survey& survey, const NodeSnapshot& node) {
  const bool has_all_ranks = !node.rows.at(0).id.is_command && node.started_by_command().empty() &&
                             survey.silent_nodes == 0;
  return DiagnoseGroup(survey.groups, {has_all_ranks, node.attempt.store_port});
}

void GroupWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  if (!node.attempt.is_undisturbed) return;
  Duration longest{};
  for (const auto& [number, python] : node.pythons) {
    if (!python.group.is_forming() || python.ended_at || python.failure) continue;
    longest = std::max(longest, now - python.group.since);
    if (now - python.group.since >= kBeforeServingOwnPort) ServeOwnPort(python.group, node, step);
  }
  if (node.attempt.placement.node_rank != 0 || patience_ == 0s) return;
  FollowArrivals(node, now, step);
  if (const Survey* survey = node.SurveyOf(Survey::Topic::kGroup)) {
    using enum GroupProblem::Kind;
    const GroupProblem problem = DiagnoseGroup(*survey, node).value_or(GroupProblem());
    // Ranks that are merely late may be so for good reason.
    const bool may_be_late = problem.kind == kAbsentRanks || problem.kind == kUnexplained ||
                             problem.kind == kMadeAgain || problem.kind == kStoreUnreachable;
    if (!may_be_late && (problem.is_certain() || longest >= patience_)) {
      diagnose_at_ = Instant::max();
      step.findings.emplace_back(problem);
    }
  }
  if (longest < kBeforeDiagnosing || now < diagnose_at_) return;
  diagnose_at_ = now + longest / 2;
  step.Ask(Survey::Topic::kGroup, kTimeToSurveyGroup);
}

// The ranks were told that a launcher serves the store, and so rank 0 will not.
void GroupWatch::ServeOwnPort(const GroupState& group, const NodeSnapshot& node, Step& step) {
  if (node.rows.at(0).id.is_command || group.stage != Stage::kDialling || group.rank != 0 ||
      !group.expects_server || group.port == 0 || group.port > UINT16_MAX ||
      group.port == node.attempt.store_port)
    return;
  const auto [port, is_new] = own_ports_.try_emplace(group.port);
  if (is_new) {
    step.requests.emplace_back(Inspection{.lookups = 5s});
  } else if (group.is_looked_up && !std::exchange(port->second, true) && group.address_is_own) {
    step.requests.emplace_back(OwnPort{group.address, group.port, node.attempt.store_port});
  }
}

// The store shows that some ranks wait; each node then tells which of its own have not reached it.
void GroupWatch::FollowArrivals(const NodeSnapshot& node, Instant now, Step& step) {
  const int world_size = node.attempt.placement.world_size;
  if (!node.store_arrivals || node.store_arrivals == 0 || world_size < 2) return;
  if (!first_arrival_at_) count_arrivals_at_ = *(first_arrival_at_ = now) + patience_ / 8;
  const Instant first_at = *first_arrival_at_;
  if (const Survey* survey = node.SurveyOf(Survey::Topic::kArrivals)) {
    MissingRanks missing{
        {}, world_size, now - first_at, node.attempt.store_host, node.attempt.store_port};
    int absent = 0;
    int last_node = -1;
    for (const GroupSample& one : survey->groups) {
      if (one.is_at_store) continue;
      if (std::exchange(last_node, one.id.node) != one.id.node)
        missing.by_node.push_back({.hosts = {one.id.host}});
      missing.by_node.back().ranks.insert(one.id.rank);
      ++absent;
    }
    if (absent == 0 || absent >= world_size) return;
    step.findings.emplace_back(std::move(missing));
    arrival_patience_ = std::min<Duration>(4 * arrival_patience_, 24h * 365);
    follows_arrivals_ = true;
  }
  // A rank may connect more than once, so the count alone does not show that all have.
  if (now >= count_arrivals_at_) {
    count_arrivals_at_ = now + patience_ / 8;
    follows_arrivals_ &= node.store_arrivals < world_size || node.has_clients_waiting_at_store;
  }
  if (!follows_arrivals_ || !step.Reached(first_at + arrival_patience_, now)) return;
  follows_arrivals_ = false;
  step.Ask(Survey::Topic::kArrivals, 5s);
}

}  // namespace rankrun
