#include "supervisor/diagnose/progress/hang.h"

#include "base/exit_codes.h"
#include "supervisor/diagnose/progress/standstill.h"

namespace rankrun {

namespace {

constexpr Duration kTimeToAnswer = 10s;

bool HasWaited(const HangSample& sample, Duration time) {
  return sample.collectives && sample.collectives->waits && sample.collectives->stayed_for >= time;
}

// A rank lets go of the GIL while it sleeps in a collective.
bool IsStuckByItself(const HangSample& sample) {
  return sample.is_frozen() || (!sample.busy && !HasWaited(sample, 0s) &&
                                (sample.keeps_gil() || !MayWaitForPeers(sample.stack.frames)));
}

// For what is not counted: send and recv, and other libraries than PyTorch. NCCL keeps talking
// while it spins, and a logger talks to others than ranks.
bool AreInCollectives(const std::vector<HangSample>& samples) {
  std::map<int64_t, std::set<int>> ends;
  for (const HangSample& sample : samples) {
    for (const int64_t link : sample.active_links) ends[link].insert(sample.stack.rank);
  }
  return std::ranges::all_of(samples, [&](const HangSample& sample) {
    return !sample.busy && std::ranges::any_of(sample.active_links, [&](int64_t link) {
      return ends[link].size() == 2;
    });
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
Hang Blame(const std::vector<HangSample>& samples, Duration timeout) {
  using enum Suspect::Sign;
  std::map<std::vector<Frame>, int> sharing;
  for (const HangSample& sample : samples) ++sharing[sample.stack.frames];
  const HangSample& culprit = *std::ranges::min_element(samples, {}, [&](const HangSample& sample) {
    return std::tuple(!sample.is_frozen(), !IsStuckByItself(sample),
                      MayWaitForPeers(sample.stack.frames), sharing[sample.stack.frames],
                      -sample.since_heartbeat.value_or(sample.still_for));
  });
  const auto sign = [&] {
    if (culprit.is_frozen()) return kFrozen;
    if (samples.size() == 1) return kOnlyRank;
    if (sharing.size() == 1) return kSameStacks;
    if (!culprit.since_heartbeat && std::ranges::all_of(samples, IsStuckByItself))
      return 2 * sharing[culprit.stack.frames] < std::ssize(samples) ? kRarestStack
                                                                     : kNoneInCollective;
    if (MayWaitForPeers(culprit.stack.frames)) return kWaitsElsewhere;
    return !culprit.busy && std::ranges::any_of(samples, &HangSample::busy) ? kPeersSpin
                                                                            : kPeersWait;
  };
  return {{culprit, sign()}, {timeout}};
}

event::Trouble TroubleOf(const Hang& hang, const Survey& pulse) {
  Cause cause{.kind = CauseKind::kHang, .exit_code = kExitHung, .facts = {hang.suspect}};
  const auto& [sample, sign] = hang.suspect;
  if (hang.stall) {
    cause = CauseOf(*hang.stall, Standstill::End::kRankrun);
  } else if ((sign != Suspect::Sign::kSameStacks && sign != Suspect::Sign::kNoneInCollective) ||
             !hang.timeout.late_heartbeats.empty() || !sample.collectives) {
    PutBlameOn(sample, cause);
  }
  cause.facts.insert(cause.facts.begin(), hang.timeout);
  return {event::Trouble::Remedy::kEndAttempt, std::move(cause), pulse.Stacks()};
}

}  // namespace

Duration StillnessToAsk(Duration timeout, int node_rank, int nodes, Duration since_other_asked) {
  if (node_rank == 0) return timeout / 8;
  return since_other_asked > timeout / 2 ? timeout / 2 + timeout / 2 / nodes * node_rank
                                         : Duration::max();
}

std::optional<Hang> HangDetector::Observe(const std::vector<HangSample>& samples, Instant now) {
  if (samples.empty()) return std::nullopt;
  if (std::ranges::any_of(
          samples, [](const HangSample& sample) { return sample.since_heartbeat.has_value(); })) {
    return JudgeHeartbeats(samples);
  }
  // A busy rank is working if all idle ones may be waiting for it, and spinning if one is not.
  const bool all_wait = std::ranges::all_of(
      samples, [&](const HangSample& one) { return HasWaited(one, timeout_ / 8); });
  const bool looks_stuck = all_wait || std::ranges::none_of(samples, &HangSample::busy) ||
                           std::ranges::any_of(samples, IsStuckByItself);
  const Duration still_for = std::ranges::min(samples, {}, &HangSample::still_for).still_for;
  if (!looks_stuck || (!all_wait && HasMoved(samples))) stuck_since_.reset();
  if (looks_stuck && !stuck_since_) stuck_since_ = now;
  previous_.clear();
  for (const HangSample& sample : samples) previous_[sample.stack.rank] = sample;
  if (!stuck_since_ || now - *stuck_since_ < timeout_ * 2 / 3 || still_for < timeout_)
    return std::nullopt;
  return Explain(samples);
}

Hang HangDetector::Explain(const std::vector<HangSample>& samples) const {
  if (std::optional<Hang> hang = JudgeHeartbeats(samples)) return *hang;
  Hang hang = Blame(samples, timeout_);
  hang.stall = DiagnoseStall(samples, true);
  return hang;
}

std::optional<Hang> HangDetector::JudgeHeartbeats(const std::vector<HangSample>& samples) const {
  std::set<int> late;
  for (const HangSample& sample : samples) {
    if (sample.since_heartbeat >= timeout_) late.insert(sample.stack.rank);
  }
  if (late.empty()) return std::nullopt;
  // A rank that still beats is well, whatever its stack.
  std::vector<HangSample> suspects = samples;
  std::erase_if(suspects, [&](const HangSample& sample) {
    return sample.since_heartbeat && *sample.since_heartbeat < timeout_ / 2;
  });
  Hang hang = Blame(suspects, timeout_);
  hang.timeout.late_heartbeats = std::move(late);
  if (suspects.size() == samples.size()) hang.stall = DiagnoseStall(samples, true);
  return hang;
}

bool HangDetector::HasMoved(const std::vector<HangSample>& samples) const {
  if (samples.size() != previous_.size()) return true;
  for (const HangSample& sample : samples) {
    const auto before = previous_.find(sample.stack.rank);
    if (before == previous_.end() || !InSameCall(before->second.stack.frames, sample.stack.frames))
      return true;
  }
  return AreInCollectives(samples);
}

void HangWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  using enum Survey::Topic;
  if (timeout_ == 0s || !node.attempt.trains()) return;
  if (node.NewsOf<event::Resumed>()) {
    detector_.Reset();
    was_paused_ = true;
  }
  if (const auto* asked = node.NewsOf<news::Surveyed>();
      asked && asked->topic == kPulse && !is_waiting_)
    asked_by_other_at_ = now;
  if (node.Inspected().heartbeats) {
    was_paused_ = false;
    is_waiting_ = HasReasonToAsk(node, now);
    is_waiting_ ? step.Ask(kPulse, kTimeToAnswer) : detector_.Reset();
  }
  if (const Survey* pulse = node.SurveyOf(kPulse)) {
    is_waiting_ = false;
    if (!was_paused_) Judge(*pulse, now, step);
  }
  if (const Survey* last = node.SurveyOf(kStacks)) {
    for (const HangSample& fresh : last->waits) {
      for (HangSample& sample : hung_.waits) {
        if (sample.stack.rank == fresh.stack.rank) sample.stack = fresh.stack;
      }
    }
    step.findings.emplace_back(TroubleOf(detector_.Explain(hung_.waits), hung_));
  }
  if (now >= std::max(checked_at_, node.attempt.started_at) + timeout_ / 8) {
    checked_at_ = now;
    // While their disk does not answer, nothing is asked or told, and so no hang is declared.
    if (!std::exchange(is_waiting_, true))
      step.requests.emplace_back(Inspection{.heartbeats = true});
  }
  step.Reached(std::max(checked_at_, node.attempt.started_at) + timeout_ / 8, now);
}

bool HangWatch::HasReasonToAsk(const NodeSnapshot& node, Instant now) const {
  std::optional<Instant> active_at;
  bool has_heartbeats = false;
  for (const Rank& tree : node.trees()) {
    if (!tree.is_running) continue;
    if (tree.heartbeat_at && now - *tree.heartbeat_at >= timeout_) return true;
    has_heartbeats |= tree.heartbeat_at.has_value();
    active_at = std::max(active_at.value_or(Instant()), tree.activity.active_at());
  }
  if (has_heartbeats || needs_heartbeat_ || !active_at) return false;
  for (const auto& [number, python] : node.pythons) {
    if (python.tallies) active_at = std::max(*active_at, python.tallies->counted_at());
  }
  const Placement& placement = node.attempt.placement;
  return now - *active_at >=
         StillnessToAsk(timeout_, placement.node_rank, placement.nodes, now - asked_by_other_at_);
}

void HangWatch::Judge(const Survey& pulse, Instant now, Step& step) {
  // A node that does not answer is the rendezvous' business.
  if (pulse.silent_nodes > 0) return detector_.Reset();
  const std::optional<Hang> hang = detector_.Observe(pulse.waits, now);
  if (!hang) return;
  const auto lacks_stack = [](const HangSample& one) {
    return one.keeps_gil() || std::ranges::any_of(one.stack.loaders, [](const PythonStack& loader) {
             return loader.frames.empty();
           });
  };
  if (std::ranges::none_of(pulse.waits, lacks_stack))
    return (void)step.findings.emplace_back(TroubleOf(*hang, pulse));
  // The job is ended whatever they show, so those that did not answer may be signalled for them.
  hung_ = pulse;
  is_waiting_ = true;
  step.Ask(Survey::Topic::kStacks, kTimeToAnswer, true);
}

}  // namespace rankrun
