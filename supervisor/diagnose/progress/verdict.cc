#include "supervisor/diagnose/progress/verdict.h"

#include <fmt/format.h>

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/diagnose/progress/waits.h"

namespace rankrun {

namespace {

constexpr size_t kMostPlaces = 4;

// The user's innermost frame, after the innermost of a library that has called PyTorch for it.
std::vector<Frame> OnlyPlacesOf(const std::vector<Frame>& frames) {
  if (frames.empty()) return {};
  const Frame& own = InnermostOwn(frames);
  const auto caller = std::ranges::find_if(frames, [](const Frame& frame) {
    return LibraryOf(frame.file) != "torch" && LibraryOf(frame.file) != "Python";
  });
  std::vector<Frame> places;
  std::ranges::copy_if(frames, std::back_inserter(places), [&](const Frame& frame) {
    return &frame == &own || &frame == std::to_address(caller) || WaitsForLoader({frame}) ||
           !frame.lock.empty();
  });
  return places;
}

RanksAlike AlikeOf(const Wait& wait, bool shows_sizes) {
  const HangSample& rank = *wait.rank;
  RanksAlike alike{
      {rank.id.rank}, rank.stack, wait.call, rank.state.still_for, rank.state.waits_for_gpu(),
      rank.gpu};
  alike.stack.frames = OnlyPlacesOf(rank.stack.frames);
  alike.call.origin = OnlyPlacesOf(wait.call.origin);
  if (const auto parts = Split(wait.call.group, ':');
      alike.call.label.empty() && parts.size() > 2 && parts[1] != "0")
    alike.call.label = parts[1];
  if (!shows_sizes || wait.call.name == "barrier") alike.call.elements.reset();
  if (!WaitsForLoader(rank.stack.frames)) alike.stack.loaders.clear();
  for (PythonStack& loader : alike.stack.loaders) {
    if (!loader.frames.empty()) loader.frames = {InnermostOwn(loader.frames)};
  }
  return alike;
}

std::string KeyOf(const RanksAlike& alike, bool waits) {
  const Collective& call = alike.call;
  const RankStack& stack = alike.stack;
  if (waits) {
    // Ranks may have gone on from their call to any line.
    return fmt::format("{} {} {} {} {} {}", IsOfNccl(call.group), call.name, call.label,
                       call.elements.value_or(0), call.elements ? call.dtype : "",
                       call.is_recorded && IsOfNccl(call.group) ? PlaceOf(call.origin)
                       : stack.frames.empty()                   ? ""
                                              : InnermostOwn(stack.frames).function);
  }
  std::set<std::string> loaders;
  for (const PythonStack& one : stack.loaders)
    loaders.insert(one.frames.empty() ? std::to_string(one.pid) : PlaceOf(one.frames));
  return fmt::format("{} {} {} {} {}", static_cast<int>(stack.problem), PlaceOf(stack.frames),
                     WaitsForLoader(stack.frames), alike.waits_for_gpu,
                     Join({loaders.begin(), loaders.end()}, " "));
}

// The largest groups come first.
std::vector<RanksAlike> Grouped(const std::vector<Wait>& waits, bool shows_sizes) {
  std::map<std::string, RanksAlike> by_key;
  for (const Wait& wait : waits) {
    const RanksAlike one = AlikeOf(wait, shows_sizes);
    RanksAlike& alike = by_key.try_emplace(KeyOf(one, !wait.call.group.empty()), one).first->second;
    alike.ranks.insert(one.stack.rank);
    alike.waited = std::max(alike.waited, one.waited);
    if (alike.call.number != one.call.number) alike.call.number = 0;
    if (alike.call.peer != one.call.peer) alike.call.peer.reset();
  }
  std::vector<RanksAlike> groups;
  groups.reserve(by_key.size());
  for (auto& [key, alike] : by_key) groups.push_back(std::move(alike));
  std::ranges::sort(groups, {}, [](const RanksAlike& one) {
    return std::pair(-std::ssize(one.ranks), one.stack.rank);
  });
  if (groups.size() <= kMostPlaces) return groups;
  // The odd one out is the one to look at.
  std::swap(groups[kMostPlaces - 1], groups.back());
  RanksAlike rest;
  for (; groups.size() > kMostPlaces; groups.pop_back(), ++rest.other_places)
    rest.ranks.merge(groups.back().ranks);
  groups.push_back(std::move(rest));
  return groups;
}

// A rank spins while it waits, so its use of a core shows work only while it runs Python.
Duration IdleFor(const HangSample& rank, const Waits& waits) {
  const CollectiveState& state = rank.state;
  // The counts alone can mislead, but for a rank that makes a communicator.
  const auto calls = waits.calls.find(&rank);
  if (calls == waits.calls.end() ||
      (calls->second[0].name.empty() && calls->second[0].number != 1)) {
    return state.waits_for_gpu()
               ? std::min(rank.inactive_for, std::max(rank.idle_for, state.waited_for_gpu()))
               : rank.idle_for;
  }
  const Duration idle_for = waits.awaited.contains(&rank) ? rank.idle_for : rank.inactive_for;
  return std::max(idle_for, std::min(rank.quiet_for, state.blocked_for));
}

}  // namespace

HangVerdict JudgeStandstill(const std::vector<HangSample>& samples) {
  using enum Standstill::Reason;
  Waits waits = FollowWaits(samples);
  HangVerdict verdict{{.reason = waits.reason}, {}, waits.is_proven};
  Standstill& standstill = verdict.standstill;
  std::set<const HangSample*> shown(waits.culprits.begin(), waits.culprits.end());
  std::vector<Wait> elsewhere;
  elsewhere.reserve(shown.size());
  for (const HangSample* culprit : shown) elsewhere.push_back({culprit});
  std::erase_if(waits.at_root, [&](const Wait& wait) { return !shown.insert(wait.rank).second; });
  for (const Wait& wait : waits.at_root) {
    const CollectiveState& state = wait.rank->state;
    standstill.waited = std::max(standstill.waited, state.still_for);
    verdict.shortest_wait = std::min(verdict.shortest_wait, state.still_for);
    const GroupCount* count = state.CountOf(wait.call.group);
    standstill.lacks_recorder |= count != nullptr && count->on_gpu() && !count->is_recorded;
  }
  std::vector<Wait> behind;
  const auto is_running = [](const HangSample& one) {
    return one.fate != HangSample::Fate::kFinished;
  };
  const auto running = std::ranges::count_if(samples, is_running);
  for (const HangSample& rank : samples) {
    verdict.idle_for = std::min(verdict.idle_for, IdleFor(rank, waits));
    if (waits.calls.empty() && ((running == 1 && is_running(rank)) || rank.is_frozen()) &&
        !verdict.culprit)
      verdict.culprit = rank;
    if (shown.contains(&rank)) continue;
    if (waits.calls.contains(&rank)) {
      behind.push_back({&rank, waits.calls.at(&rank)[0]});
    } else if (waits.culprits.empty()) {
      elsewhere.push_back({&rank});
    }
  }
  const bool shows_sizes = waits.reason == kDifferentCalls || waits.reason == kDifferentSizes;
  standstill.waiting = Grouped(waits.at_root, shows_sizes);
  standstill.behind = Grouped(behind, false);
  standstill.elsewhere = Grouped(elsewhere, false);
  if (!waits.culprits.empty()) verdict.culprit = *waits.culprits[0];
  return verdict;
}

Cause CauseOf(HangVerdict verdict, Standstill::End end) {
  verdict.standstill.end = end;
  Cause cause{
      .kind = CauseKind::kHang, .exit_code = kExitHung, .facts = {std::move(verdict.standstill)}};
  if (verdict.culprit) {
    (cause.rank = verdict.culprit->id)->pid = verdict.culprit->stack.pid;
    cause.facts.emplace_back(verdict.culprit->stack);
  }
  return cause;
}

}  // namespace rankrun
