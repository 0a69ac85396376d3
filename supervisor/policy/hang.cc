#include "supervisor/policy/hang.h"

#include <algorithm>

#include "base/exit_codes.h"
#include "base/text.h"

namespace rankrun {
namespace {

bool IsStuckByItself(const Pulse& pulse) {
  return pulse.frozen || (!pulse.busy && !MayWaitForPeers(pulse.stack.frames));
}

// NCCL keeps talking while it spins, and a logger talks to others than ranks.
bool AreInCollectives(const std::vector<Pulse>& pulses) {
  std::map<int64_t, std::set<int>> ends;
  for (const Pulse& pulse : pulses) {
    for (const int64_t link : pulse.active_links) ends[link].insert(pulse.stack.rank);
  }
  return std::ranges::all_of(pulses, [&](const Pulse& pulse) {
    return !pulse.busy && std::ranges::any_of(pulse.active_links,
                                              [&](int64_t link) { return ends[link].size() == 2; });
  });
}

// A loop that spins stays in one call, on whichever of its lines.
bool InSameCall(const std::vector<Frame>& a, const std::vector<Frame>& b) {
  if (a.empty() || b.empty()) return a.empty() == b.empty();
  return a[0].function == b[0].function &&
         std::equal(a.begin() + 1, a.end(), b.begin() + 1, b.end());
}

// One that is frozen, or waits for nobody; else the one with the rarest stack; else the first to
// stand still.
Cause Blame(const std::vector<Pulse>& pulses, std::string what) {
  std::map<std::string, int> counts;
  const auto sharing_stack = [&](const Pulse& pulse) -> int& {
    return counts[FormatFrames(pulse.stack.frames, "")];
  };
  for (const Pulse& pulse : pulses) ++sharing_stack(pulse);
  const Pulse& culprit = *std::ranges::min_element(pulses, {}, [&](const Pulse& pulse) {
    return std::tuple(!pulse.frozen, !IsStuckByItself(pulse), MayWaitForPeers(pulse.stack.frames),
                      sharing_stack(pulse), -pulse.since_heartbeat.value_or(pulse.still_for));
  });
  const std::string stack = FormatFrames(culprit.stack.frames, "  ");
  const auto spinning = std::ranges::count_if(pulses, &Pulse::busy);
  std::string why = "it is the likely culprit: ";
  if (culprit.frozen) {
    why = culprit.stack.problem;
  } else if (pulses.size() == 1) {
    why = culprit.busy ? "it is busy" : "it uses no CPU";
  } else if (counts.size() == 1) {
    why = stack.empty() ? "without Python stacks, no rank stands out"
                        : "all ranks are at the same line, so none stands out";
  } else if (!culprit.since_heartbeat && std::ranges::all_of(pulses, IsStuckByItself)) {
    const bool is_odd = 2 * sharing_stack(culprit) < std::ssize(pulses);
    why = is_odd ? "no rank is in a collective, and this one has the rarest stack"
                 : "no rank is in a collective, and none stands out";
  } else if (!MayWaitForPeers(culprit.stack.frames)) {
    why += fmt::format("it is in no collective, while {}",
                       spinning > 0 && !culprit.busy ? "its peers spin" : "its peers wait");
  } else {
    why += "it waits at another place than its peers, so they may disagree on the next collective";
  }
  return {.kind = CauseKind::kHang,
          .exit_code = kExitHung,
          .rank = culprit.stack.rank,
          .local_rank = culprit.local_rank,
          .host = culprit.stack.host,
          .pid = culprit.stack.pid,
          .what = "hung",
          .details = {{"hang", std::move(what) + " (--hang-timeout)"}, {"why", why}},
          .traceback = stack.empty() ? ""
                                     : "Stack (most recent call last):\n" +
                                           stack.substr(0, stack.size() - 1)};
}

}  // namespace

std::optional<Cause> HangJudge::Observe(const std::vector<Pulse>& pulses, Instant now) {
  if (pulses.empty()) return std::nullopt;
  if (std::ranges::any_of(pulses,
                          [](const Pulse& pulse) { return pulse.since_heartbeat.has_value(); })) {
    return JudgeHeartbeats(pulses);
  }
  // A busy rank is working if all idle ones may be waiting for it, and spinning if one is not.
  const bool looks_stuck =
      std::ranges::none_of(pulses, &Pulse::busy) || std::ranges::any_of(pulses, IsStuckByItself);
  const Duration still_for = std::ranges::min(pulses, {}, &Pulse::still_for).still_for;
  if (!looks_stuck || HasMoved(pulses)) stuck_since_.reset();
  if (looks_stuck && !stuck_since_) stuck_since_ = now;
  previous_.clear();
  for (const Pulse& pulse : pulses) previous_[pulse.stack.rank] = pulse;
  if (!stuck_since_ || now - *stuck_since_ < timeout_ * 2 / 3 || still_for < timeout_)
    return std::nullopt;
  return Blame(pulses, fmt::format("no rank has made progress for {}", FormatDuration(timeout_)));
}

std::optional<Cause> HangJudge::JudgeHeartbeats(const std::vector<Pulse>& pulses) const {
  std::set<int> late;
  for (const Pulse& pulse : pulses) {
    if (pulse.since_heartbeat >= timeout_) late.insert(pulse.stack.rank);
  }
  if (late.empty()) return std::nullopt;
  // A rank that still beats is well, whatever its stack.
  std::vector<Pulse> suspects = pulses;
  std::erase_if(suspects, [&](const Pulse& pulse) {
    return pulse.since_heartbeat && *pulse.since_heartbeat < timeout_ / 2;
  });
  return Blame(suspects,
               fmt::format("no heartbeat from rank{} {} for {}", late.size() > 1 ? "s" : "",
                           FormatRanges(late, 8), FormatDuration(timeout_)));
}

bool HangJudge::HasMoved(const std::vector<Pulse>& pulses) const {
  if (pulses.size() != previous_.size()) return true;
  for (const Pulse& pulse : pulses) {
    const auto before = previous_.find(pulse.stack.rank);
    if (before == previous_.end() || !InSameCall(before->second.stack.frames, pulse.stack.frames))
      return true;
  }
  return AreInCollectives(pulses);
}

}  // namespace rankrun
