#include "supervisor/diagnose/progress/waits.h"

#include "base/text.h"

namespace rankrun {

namespace {

// One collective or transfer, and the ranks that it needs.
struct Meeting {
  std::vector<Wait> present;
  std::vector<const HangSample*> absent;  // they have not issued it, and wait in nothing else
  size_t size = 0;

  bool is_whole() const { return present.size() == size; }
  bool is_oldest() const { return std::ranges::any_of(present, &Wait::is_oldest); }
};

struct Group {
  GroupCount count;                          // of any member
  std::map<int, const HangSample*> members;  // by their place in it
  int64_t least = INT64_MAX;                 // that any of them has entered
};

std::map<std::string, Group> GroupsOf(const std::vector<HangSample>& samples) {
  std::map<std::string, Group> groups;
  for (const HangSample& rank : samples) {
    for (const GroupCount& count : rank.state.counts) {
      Group& group = groups.try_emplace(count.group, Group{count}).first->second;
      group.members[count.place] = &rank;
      if (group.count.ranks.empty()) group.count.ranks = count.ranks;
      // If it keeps the GIL in a launch, or has left at once, it got further than it could tell.
      const bool is_stale = rank.fate == HangSample::Fate::kFinished
                                ? !rank.state.has_last_counts
                                : rank.state.is_silent && rank.state.waits_for_gpu();
      if (!is_stale) group.least = std::min(group.least, count.entered);
    }
  }
  // A rank may have got stuck before it made a group, or could tell of it.
  std::map<int, const HangSample*> by_rank;
  for (const HangSample& rank : samples) by_rank[rank.id.rank] = &rank;
  for (auto& [name, group] : groups) {
    const std::vector<int>& ranks = group.count.ranks;
    for (int place = 0;
         place < (group.count.size == std::ssize(samples) ? group.count.size : std::ssize(ranks));
         ++place) {
      const auto member = by_rank.find(place < std::ssize(ranks) ? ranks[place] : place);
      if (member != by_rank.end()) group.members.try_emplace(place, member->second);
    }
  }
  return groups;
}

// What is not recorded, such as the making of a communicator, shows in the counts.
std::vector<Collective> CallsOf(const HangSample& rank,
                                const std::map<std::string, Group>& groups) {
  const CollectiveState& state = rank.state;
  if (rank.is_frozen() || rank.fate == HangSample::Fate::kFinished) return {};
  if (!state.calls.empty() || !state.is_blocked() || WaitsForLoader(rank.stack.frames))
    return state.calls;
  for (const GroupCount& count : state.counts) {
    const int64_t least = groups.at(count.group).least;
    if ((!count.is_recorded || (count.on_gpu() && least == 0)) && count.entered > least)
      return {{.group = count.group, .number = least + 1}};
    if (count.on_gpu() && !count.is_recorded && state.is_silent && state.waits_for_gpu())
      return {{.group = count.group}};
  }
  return {};
}

bool HasIssued(const HangSample& rank, const Wait& wait) {
  const Collective& call = wait.call;
  if (call.number == 0) return rank.state.waits_for_gpu();  // so it may have
  // gloo counts transfers too, but leaves them out of the recorder's numbers.
  const bool has_own_numbers = call.is_recorded && !IsOfNccl(call.group);
  return rank.state.Entered(call.group) >=
         (has_own_numbers ? wait.rank->state.Entered(call.group) : call.number);
}

std::vector<Meeting> MeetingsOf(const std::map<std::string, Group>& groups, Waits& waits) {
  // A transfer goes by its sender and receiver, and a collective by its number.
  std::map<std::tuple<std::string, int64_t, int, int>, Meeting> by_call;
  for (auto& [rank, calls] : waits.calls) {
    for (Collective& call : calls) {
      if (!groups.contains(call.group)) continue;
      const auto& members = groups.at(call.group).members;
      const auto peer = members.find(call.peer.value_or(-1));
      call.peer = peer == members.end() ? std::nullopt : std::optional(peer->second->id.rank);
      std::pair ends(call.peer ? rank->id.rank : -1, call.peer.value_or(-1));
      if (call.name == "recv") std::swap(ends.first, ends.second);
      Meeting& meeting = by_call[{call.group, call.number, ends.first, ends.second}];
      const bool is_oldest = &call == calls.data() || (call.peer && calls[0].peer);
      if (!call.peer || std::ranges::count(meeting.present, rank, &Wait::rank) == 0)
        meeting.present.push_back({rank, call, is_oldest});
      meeting.size = call.peer ? 2 : groups.at(call.group).count.size;
      if (!call.peer) continue;
      waits.awaited.insert(peer->second);
      if (!waits.calls.contains(peer->second)) meeting.absent = {peer->second};
    }
  }
  std::vector<Meeting> meetings;
  for (auto& [key, meeting] : by_call) {
    std::set<const HangSample*> present;
    for (const Wait& wait : meeting.present) present.insert(wait.rank);
    const Wait& first = meeting.present[0];
    for (const auto& [place, member] : groups.at(first.call.group).members) {
      if (first.call.peer) break;
      if (present.contains(member) || HasIssued(*member, first)) continue;
      waits.awaited.insert(member);
      if (!waits.calls.contains(member)) meeting.absent.push_back(member);
    }
    meetings.push_back(std::move(meeting));
  }
  return meetings;
}

// Nothing if the ranks agree, as far as that is known.
std::optional<Standstill::Reason> DisagreementIn(const Meeting& meeting) {
  std::set<std::string> names;
  std::set<std::pair<std::optional<int64_t>, std::string>> sizes;
  bool are_comparable = true;
  for (const auto& [rank, call, is_oldest] : meeting.present) {
    if (call.name.empty() || (call.number == 0 && !call.peer)) continue;
    are_comparable &= call.is_recorded == meeting.present[0].call.is_recorded;
    names.insert(call.peer ? "" : call.name);
    sizes.emplace(call.elements, call.dtype);
  }
  if (!are_comparable) return std::nullopt;
  if (names.size() > 1) return Standstill::Reason::kDifferentCalls;
  return sizes.size() > 1 ? std::optional(Standstill::Reason::kDifferentSizes) : std::nullopt;
}

// NCCL's barrier is an all_reduce of one number, and pairs with another such.
bool CannotPair(const Meeting& meeting) {
  return meeting.is_whole() &&
         std::ranges::all_of(meeting.present,
                             [](const Wait& one) { return one.call.is_recorded; }) &&
         !std::ranges::all_of(meeting.present, [](const Wait& one) {
           return IsOfNccl(one.call.group) &&
                  (one.call.name == "barrier" ||
                   (one.call.name == "all_reduce" && one.call.elements == 1));
         });
}

// Each of these returns whether it has found the reason.
bool FindDisagreement(const std::vector<Meeting>& meetings, Waits& waits) {
  for (const Meeting& meeting : meetings) {
    const std::optional<Standstill::Reason> reason = DisagreementIn(meeting);
    if (!reason) continue;
    waits.reason = *reason;
    waits.is_proven = CannotPair(meeting);
    waits.at_root = meeting.present;
    return true;
  }
  return false;
}

bool FindAbsent(const std::vector<Meeting>& meetings, bool only_oldest, Waits& waits) {
  std::set<const HangSample*> absent;
  for (const Meeting& meeting : meetings) {
    if (meeting.absent.empty() || (only_oldest && !meeting.is_oldest())) continue;
    absent.insert(meeting.absent.begin(), meeting.absent.end());
    waits.at_root.insert(waits.at_root.end(), meeting.present.begin(), meeting.present.end());
    const Collective& call = meeting.present[0].call;
    // Other counts may be a second old, or include transfers.
    waits.is_proven |= call.is_recorded && IsOfNccl(call.group) && call.number > 0 &&
                       std::ranges::any_of(meeting.absent, [&](const HangSample* one) {
                         return one->fate == HangSample::Fate::kFinished &&
                                one->state.has_last_counts &&
                                one->state.CountOf(call.group) != nullptr;
                       });
  }
  if (absent.empty()) return false;
  std::vector<const HangSample*>& culprits = waits.culprits = {absent.begin(), absent.end()};
  // One that does not wait for its GPU cannot be the victim of a collective in a CUDA graph.
  std::ranges::stable_sort(culprits, {}, [](const HangSample* one) {
    return std::tuple(!one->is_frozen(), one->state.waits_for_gpu(), -one->idle_for);
  });
  waits.reason = culprits[0]->fate == HangSample::Fate::kFinished ? Standstill::Reason::kHasFinished
                                                                  : Standstill::Reason::kAbsent;
  // When most ranks are elsewhere, it is as likely that the few should not be waiting.
  if (culprits.size() > waits.calls.size() && !culprits[0]->is_frozen()) {
    culprits.clear();
    waits.reason = Standstill::Reason::kSomeAreElsewhere;
  }
  return true;
}

// Only work of its own can keep a GPU from its oldest collective.
bool FindLateGpu(const std::vector<Meeting>& meetings, Waits& waits) {
  for (const Meeting& meeting : meetings) {
    std::vector<Wait> started;
    std::vector<const HangSample*> late;
    for (const Wait& wait : meeting.present) {
      if (wait.call.has_started) started.push_back(wait);
      if (!wait.call.has_started && wait.is_oldest && wait.call.is_recorded &&
          wait.rank->state.is_timed)
        late.push_back(wait.rank);
    }
    if (started.empty() || late.empty()) continue;
    waits.reason = Standstill::Reason::kGpuIsLate;
    waits.at_root.insert(waits.at_root.end(), started.begin(), started.end());
    waits.culprits.insert(waits.culprits.end(), late.begin(), late.end());
  }
  return !waits.culprits.empty();
}

bool FindWholeMeeting(const std::vector<Meeting>& meetings, Waits& waits) {
  for (const Meeting& meeting : meetings) {
    const auto all = [&](auto holds) { return std::ranges::all_of(meeting.present, holds); };
    if (!meeting.is_whole() || !all(&Wait::is_oldest)) continue;
    const Collective& call = meeting.present[0].call;
    if (!IsOfNccl(call.group) && call.number == 0 && !call.peer) continue;
    waits.reason =
        !IsOfNccl(call.group) || all([](const Wait& one) { return one.call.has_started; })
            ? Standstill::Reason::kAllHaveStarted
        : all([](const Wait& one) { return one.rank->state.is_timed; })
            ? Standstill::Reason::kNoGpuHasStarted
            : Standstill::Reason::kAllHaveIssued;
    waits.at_root = meeting.present;
    return true;
  }
  return false;
}

}  // namespace

Waits FollowWaits(const std::vector<HangSample>& samples) {
  const std::map<std::string, Group> groups = GroupsOf(samples);
  Waits waits;
  for (const HangSample& rank : samples) {
    if (auto calls = CallsOf(rank, groups); !calls.empty()) waits.calls[&rank] = std::move(calls);
  }
  if (waits.calls.empty()) return waits;
  const std::vector<Meeting> meetings = MeetingsOf(groups, waits);
  if (FindDisagreement(meetings, waits) || FindAbsent(meetings, true, waits) ||
      FindLateGpu(meetings, waits) || FindWholeMeeting(meetings, waits) ||
      FindAbsent(meetings, false, waits))
    return waits;
  const bool sees_all = std::ranges::all_of(groups, [](const auto& entry) {
    return std::ssize(entry.second.members) >= entry.second.count.size;
  });
  waits.reason = !sees_all                             ? Standstill::Reason::kSomeAreUnseen
                 : waits.calls.size() < samples.size() ? Standstill::Reason::kSomeAreElsewhere
                                                       : Standstill::Reason::kCircle;
  for (const auto& [rank, calls] : waits.calls) waits.at_root.push_back({rank, calls[0]});
  return waits;
}

}  // namespace rankrun
