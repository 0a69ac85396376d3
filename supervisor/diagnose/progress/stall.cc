#include "supervisor/diagnose/progress/stall.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

namespace rankrun {

namespace {

constexpr Duration kShortestWait = 400ms;

class Counts {
 public:
  void Add(const HangSample& sample) {
    if (!sample.collectives) return;
    for (const auto& [group, entered] : sample.collectives->counts) {
      auto& [least, most] = ranges_.try_emplace(group, entered, entered).first->second;
      least = std::min(least, entered);
      most = std::max(most, entered);
    }
  }
  bool SomeAreAheadOf(const HangSample& sample) const {
    return InAnyGroup(sample, [](int64_t entered, Range range) { return entered < range.second; });
  }
  bool SomeAreBehind(const HangSample& sample) const {
    return InAnyGroup(sample, [](int64_t entered, Range range) { return entered > range.first; });
  }

 private:
  using Range = std::pair<int64_t, int64_t>;

  bool InAnyGroup(const HangSample& sample, bool (*holds)(int64_t, Range)) const {
    return sample.collectives &&
           std::ranges::any_of(sample.collectives->counts, [&](const GroupCount& count) {
             return ranges_.contains(count.group) && holds(count.entered, ranges_.at(count.group));
           });
  }

  std::map<std::string, Range> ranges_;
};

// NCCL's calls return at once, so a rank on a GPU may come to a halt at any later line.
bool Waits(const HangSample& sample, const Counts& all) {
  const std::optional<CollectiveState>& state = sample.collectives;
  return state && !sample.is_frozen() && sample.fate != HangSample::Fate::kFinished &&
         state->stayed_for >= kShortestWait &&
         (state->waits ||
          (state->on_gpu && !WaitsForLoader(sample.stack.frames) && all.SomeAreBehind(sample)));
}

bool IsSilent(const HangSample& sample) {
  return sample.collectives && sample.collectives->is_silent;
}

// The samples of `from` that `is_culprit` go to the culprits, if there are none yet.
template <typename Predicate>
void Blame(Stall& stall, std::vector<HangSample>& from, Predicate is_culprit) {
  if (!stall.culprits.empty()) return;
  std::ranges::copy_if(from, std::back_inserter(stall.culprits), is_culprit);
  // When most ranks are elsewhere, it is as likely that the few should not be waiting.
  const size_t waiting =
      stall.waiting.size() - (&from == &stall.waiting ? stall.culprits.size() : 0);
  if (stall.culprits.size() > waiting && !stall.culprits[0].is_frozen())
    return stall.culprits.clear();
  std::erase_if(from, is_culprit);
}

}  // namespace

Duration Stall::LongestWait() const {
  Duration longest{};
  for (const HangSample& sample : waiting)
    longest = std::max(longest, sample.collectives.value_or(CollectiveState()).stayed_for);
  return longest;
}

bool Stall::IsForWork() const {
  const std::vector<HangSample>& awaited = culprits.empty() ? others : culprits;
  return !awaited.empty() && std::ranges::all_of(awaited, &HangSample::works);
}

std::optional<Stall> DiagnoseStall(const std::vector<HangSample>& samples, bool has_all_ranks) {
  // On crowded cores such a rank's agent is late, and its old counts would make it look absent.
  if (std::ranges::any_of(samples, [](const HangSample& one) {
        return IsSilent(one) && !one.is_frozen() && PollsPeers(one.stack.frames);
      }))
    return std::nullopt;
  Counts all;
  for (const HangSample& sample : samples) all.Add(sample);
  Stall stall;
  for (const HangSample& sample : samples)
    (Waits(sample, all) ? stall.waiting : stall.others).push_back(sample);
  if (stall.waiting.empty()) return std::nullopt;

  Counts waiting;
  std::set<int> awaited_peers;
  bool awaits_any_peer = false;
  for (const HangSample& sample : stall.waiting) {
    waiting.Add(sample);
    const Collective call = sample.collectives.value_or(CollectiveState()).call;
    if (call.peer) awaited_peers.insert(*call.peer);
    awaits_any_peer |= !call.peer && (call.is_point_to_point() || call.name.empty());
  }
  Blame(stall, stall.others, [](const HangSample& one) { return one.is_frozen(); });
  // Some versions count send and recv too, so a named peer comes before the counts.
  Blame(stall, stall.others,
        [&](const HangSample& one) { return awaited_peers.contains(one.stack.rank); });
  Blame(stall, stall.others, [&](const HangSample& one) { return waiting.SomeAreAheadOf(one); });
  if (!has_all_ranks) return stall;
  // A rank lets go of the GIL while it waits, so this one is in no collective.
  Blame(stall, stall.others, IsSilent);
  if (awaits_any_peer && stall.others.size() == 1)
    Blame(stall, stall.others, [&](const HangSample& one) { return !waiting.SomeAreBehind(one); });
  // It waits for its own GPU, and has not come to the collective that the others are in.
  if (stall.others.empty() && awaited_peers.empty()) {
    Blame(stall, stall.waiting, [&](const HangSample& one) {
      const CollectiveState state = one.collectives.value_or(CollectiveState());
      return state.on_gpu && !state.call.is_explicit && waiting.SomeAreAheadOf(one) &&
             !waiting.SomeAreBehind(one);
    });
  }
  return stall;
}

// Well over the job's longest gap so far. A rank that evaluates or compiles gets longer.
Duration WaitWorthNotice(Duration least, Duration longest_gap, bool is_for_work) {
  return std::max(least * (is_for_work ? 5 : 1), 5 * longest_gap);
}

Duration TurnToAsk(int node_rank) {
  return 250ms * static_cast<int>(std::bit_width(static_cast<unsigned>(node_rank)));
}

}  // namespace rankrun
