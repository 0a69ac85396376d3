#include "supervisor/policy/detectors/group.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/text.h"

namespace rankrun {

namespace {

using GroupSamples = std::vector<GroupSample>;
using Stage = GroupState::Stage;
using GroupTest = std::function<bool(const GroupSample&)>;

std::set<int> RanksWhere(const GroupSamples& samples, const GroupTest& test) {
  std::set<int> ranks;
  for (const GroupSample& sample : samples) {
    if (test(sample)) ranks.insert(sample.rank);
  }
  return ranks;
}

// Loopback means another machine on each host.
bool ShareStore(const GroupSample& a, const GroupSample& b) {
  return a.port == b.port && a.address == b.address && (!a.address_is_loopback || a.host == b.host);
}

std::optional<GroupProblem> FindMistake(const GroupSamples& samples, const GroupSamples& forming,
                                        const GroupSetting& setting) {
  using enum GroupProblem::Kind;
  for (const GroupSample& one : forming) {
    if (!one.claimed_rank || one.claimed_rank == one.rank) continue;
    const std::set<int> twins = RanksWhere(forming, [&](const GroupSample& other) {
      return ShareStore(one, other) && other.claimed_rank == one.claimed_rank;
    });
    if (twins.size() > 1) return GroupProblem{kSameNumber, one, twins};
  }
  const GroupSample& first = forming[0];
  const auto odd = std::ranges::find_if(forming, [&](const GroupSample& other) {
    return ShareStore(first, other) && other.world_size != first.world_size;
  });
  if (odd != forming.end()) {
    const GroupSample& wrong = odd->world_size == std::ssize(samples) ? first : *odd;
    return GroupProblem{kSizesDiffer, wrong, RanksWhere(forming, [&](const GroupSample& one) {
                          return one.world_size == wrong.world_size;
                        })};
  }
  if (setting.has_all_ranks && forming.size() == samples.size() &&
      first.world_size > std::ssize(samples) && first.port == setting.served_port)
    return GroupProblem{kTooFewRanks, first, RanksWhere(samples, [](const auto&) { return true; })};
  return std::nullopt;
}

}  // namespace

std::optional<GroupProblem> DiagnoseGroup(const GroupSamples& samples,
                                          const GroupSetting& setting) {
  using enum GroupProblem::Kind;
  GroupSamples forming = samples;
  std::erase_if(forming,
                [](const GroupSample& one) { return !one.is_forming() || one.world_size < 2; });
  if (forming.empty()) return std::nullopt;
  if (auto mistake = FindMistake(samples, forming, setting)) return mistake;

  const auto about = [&](GroupProblem::Kind kind,
                         const GroupTest& test) -> std::optional<GroupProblem> {
    const auto example = std::ranges::find_if(samples, test);
    if (example == samples.end()) return std::nullopt;
    return GroupProblem{kind, *example, RanksWhere(samples, test)};
  };
  const auto dials = [](const GroupSample& one) {
    return one.stage == Stage::kDialling && one.port != 0;
  };
  const GroupSample& first = forming[0];
  const int joins = std::ranges::max(forming, {}, &GroupSample::joins).joins;
  const bool is_nobodys =
      setting.has_all_ranks && std::ranges::all_of(forming, [&](const GroupSample& one) {
        return dials(one) && !one.address_is_own;
      });
  const std::pair<GroupProblem::Kind, GroupTest> tests[] = {
      {kUnknownHost, [&](auto& one) { return dials(one) && !one.address_is_known; }},
      {kForeignAddress, [&](auto& one) { return dials(one) && is_nobodys; }},
      {kLoopbackStore,
       [&](auto& one) {
         return dials(one) && one.address_is_loopback && one.host != samples[0].host;
       }},
      {kStoresDiffer, [&](auto& one) { return one.is_forming() && one.port != first.port; }},
      // It has the addresses from the last time, and a rank that is late has yet to replace its
      // own.
      {kMadeAgain,
       [&](auto& one) {
         return one.stage == Stage::kConnecting && one.joins > 1 && one.expects_server &&
                one.port == setting.served_port && !std::ranges::any_of(samples, [&](auto& other) {
                  return other.has_ended && !other.is_forming();
                });
       }},
      {kAbsentRanks, [&](auto& one) { return one.has_agent && one.joins < joins; }},
      {kUnservedPort,
       [&](auto& one) {
         return dials(one) && one.expects_server && one.port != setting.served_port;
       }},
      {kStoreUnreachable, [&](auto& one) { return dials(one) && !one.address_is_own; }}};
  for (const auto& [kind, test] : tests) {
    if (auto problem = about(kind, test)) return problem;
  }
  return GroupProblem{kUnexplained, first};
}

std::optional<UnreachablePeer> FindUnreachablePeer(std::string_view traceback) {
  const auto between = [&](std::string_view before, std::string_view ends) {
    const size_t at = traceback.rfind(before);
    const std::string_view rest =
        at == std::string_view::npos ? "" : traceback.substr(at + before.size());
    return std::string(rest.substr(0, std::min<size_t>(rest.find_first_of(ends), 64)));
  };
  if (Contains(traceback, "connectFullMesh")) {
    for (const char* before : {"remote=[", "connect ["}) {
      if (std::string address = between(before, "]"); !address.empty())
        return UnreachablePeer{std::move(address)};
    }
  }
  for (const char* before : {"onnect to ", "onnecting to "}) {
    std::string address = Contains(traceback, "NCCL") ? between(before, "< ") : "";
    if (Contains(traceback, before + address + "<"))
      return UnreachablePeer{std::move(address), true};
  }
  return std::nullopt;
}

bool IsFailureToMeet(std::string_view traceback) {
  const std::string last = ToLower(
      traceback.substr(Contains(traceback, "\n  File ") ? traceback.rfind("\n  File ") : 0));
  return std::ranges::any_of(
      std::array{"distnetworkerror", "diststoreerror", "timed out", "socket timeout",
                 "wait timeout", "connectfullmesh", "connection "},
      [&](const char* phrase) { return Contains(last, phrase); });
}

}  // namespace rankrun
