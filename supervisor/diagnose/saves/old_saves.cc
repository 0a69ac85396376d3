#include "supervisor/diagnose/saves/old_saves.h"

namespace rankrun {

void OldSaves::BeginAttempt(const Plan& plan) {
  kept_.clear();
  has_kept_weights_ = has_lost_weights_ = false;
  const std::optional<Blockage> blockage = plan.restart ? plan.restart->blockage : std::nullopt;
  has_unseen_limit_ |= blockage && !blockage->disk.empty() && blockage->needs_change;
}

GateAnswer OldSaves::Answer(const FileEvent& change, const SaveTracker& tracker, Bytes last_save) {
  const SaveTracker::Stake stake = tracker.StakeIn(change);
  const auto old = kept_.find(change.path);
  // A second writer would keep what the first has begun.
  if (stake == SaveTracker::Stake::kNone || (old != kept_.end() && old->second.is_being_replaced))
    return GateAnswer::kGoOn;
  if (drops_ > 0 || !to_drop_.empty()) return GateAnswer::kWait;
  Bytes needed = change.size;
  for (const auto& [path, kept] : kept_) needed += kept.is_being_replaced ? kept.size : 0;
  const bool is_of_weights = stake == SaveTracker::Stake::kWeights;
  // The job must not run out of room for our sake.
  needed = std::max(needed, last_save);
  if (has_unseen_limit_ || change.room <= needed / 10 * 11) {
    has_lost_weights_ |= is_of_weights;
    if (is_of_weights) unkept_ = {change.path, change.room >= 0};
    return GateAnswer::kGoOn;
  }
  kept_[change.path] = {Instant::max(), change.size, true};
  has_kept_weights_ |= is_of_weights;
  // The files of one save come back together, unless the room may be needed for the next of them.
  return tracker.has_independent_parts() || change.room < 4 * needed ? GateAnswer::kKeepBriefly
                                                                     : GateAnswer::kKeepOld;
}

void OldSaves::Note(const FileEvent& event, Instant now) {
  if (event.kind == FileEvent::Kind::kOpened && kept_.contains(event.path)) {
    kept_[event.path].at = now;
    kept_[event.path].inode = event.inode;
  }
  for (auto& [path, kept] : kept_)
    kept.is_being_replaced &= event.kind != FileEvent::Kind::kClosed || event.inode != kept.inode;
}

void OldSaves::Release(Instant until) {
  std::erase_if(kept_, [&](const auto& one) {
    if (one.second.at > until || one.second.is_being_replaced) return false;
    to_drop_.push_back(one.first);
    return true;
  });
  if (kept_.empty()) has_kept_weights_ = has_lost_weights_ = false;
}

void OldSaves::Next(const NodeSnapshot& node, Step& step) {
  if (node.NewsOf<news::OldSavesDropped>()) --drops_;
  if (unkept_ && !std::exchange(has_told_, true))
    step.findings.emplace_back(UnkeptSave{node.saves.PathOf(unkept_->path), unkept_->lacks_room});
  if (to_drop_.empty()) return;
  ++drops_;
  step.requests.emplace_back(request::DropOldSaves{std::exchange(to_drop_, {})});
}

}  // namespace rankrun
