#include "supervisor/diagnose/saves/ledger.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "supervisor/diagnose/saves/names.h"

namespace rankrun {

namespace {

constexpr size_t kMostEntries = 16384;

}  // namespace

void SaveLedger::BeginAttempt() {
  ++attempt_;
  read_.clear();
  settled_.reset();
}

void SaveLedger::Enter(const Save& save, bool is_checkpoint) {
  ++saves_;
  if (entries_.size() > kMostEntries) {
    const int kept = last_checkpoints_.empty() ? 0 : last_checkpoints_.rbegin()->second;
    std::erase_if(entries_, [&](const auto& one) { return one.second.number != kept; });
  }
  for (const auto& [path, weights] : save.files) {
    // The last save may only have been renamed, to make room for one that was then cut off.
    if (is_checkpoint || weights > 0 || !entries_.contains(path))
      entries_[path] = {saves_, attempt_, RoleOf(path), weights, is_checkpoint};
  }
}

bool SaveLedger::AddWhole(const Save& save) {
  if (!settled_) LearnFromReads();
  const bool is_checkpoint = IsCheckpoint(save);
  if (is_checkpoint && !last_checkpoints_.contains(attempt_)) NoteFirstCheckpoint(save.main_file);
  Enter(save, is_checkpoint);
  if (!is_checkpoint) return false;
  NoteSize(save.main_file, save.files.at(save.main_file));
  last_checkpoints_[attempt_] = saves_;
  own_last_ = entries_[last_name_ = save.main_file];
  ++checkpoints_;
  return true;
}

void SaveLedger::NoteSize(const std::string& path, Bytes size) {
  largest_ = std::max(largest_, size);
  if (SoundsLikeCheckpoint(path)) largest_named_ = std::max(largest_named_, size);
}

// What a job loads is a checkpoint. What it passes over for something older is not.
void SaveLedger::LearnFromReads() {
  if (read_.empty()) return;
  settled_ = resumption();
  largest_ = 0;
  for (const auto& [number, entry] : read_) {
    loaded_roles_.insert(entry.role);
    largest_named_ = largest_ = std::max(largest_, entry.weights);
  }
  for (const auto& [path, entry] : entries_) {
    if (entry.is_checkpoint && entry.number > read_.rbegin()->first)
      passed_over_roles_.insert(entry.role);
  }
}

// A job that loads its weights but not its step begins with the name that it began with before.
// Low numbers prove nothing, since they may be slots that take turns.
void SaveLedger::NoteFirstCheckpoint(const std::string& main_file) {
  const std::vector<int64_t> before = NumbersIn(last_name_);
  const std::vector<int64_t> now = NumbersIn(main_file);
  const auto step = std::ranges::mismatch(before, now).in1;
  if (settled_ && main_file == first_name_ && step != before.end() && *step > checkpoints_)
    settled_ = Resumption::kBehind;
  first_name_ = main_file;
}

// Until a restart has shown what the job loads, there are only names and sizes to go by.
bool SaveLedger::IsCheckpoint(const Save& save) const {
  const auto is_loaded = [&](const auto& file) {
    return loaded_roles_.contains(RoleOf(file.first));
  };
  if (std::ranges::any_of(save.files, is_loaded)) return true;
  if (passed_over_roles_.contains(RoleOf(save.main_file))) return false;
  if (largest_named_ == 0 && !SoundsLikeCheckpoint(save.main_file))
    return 2 * save.bytes >= largest_;
  return 2 * save.bytes >= largest_named_ && (SoundsLikeCheckpoint(save.main_file) ||
                                              save.files.at(save.main_file) <= 2 * largest_named_);
}

bool SaveLedger::MayBeLoaded(const std::string& path, const Entry& entry) const {
  return entry.weights > 0 && entry.attempt < attempt_ &&
         (entry.is_checkpoint || 10 * entry.weights >= largest_ || SoundsLikeCheckpoint(path));
}

void SaveLedger::NoteJobSave(const std::string& main_file) {
  has_lost_job_last_ = false;
  if (main_file == last_name_) return (void)(job_last_ = own_last_);
  const auto [entry, is_new] = entries_.try_emplace(main_file);
  if (is_new || entry->second.role.empty())
    entry->second = {saves_, attempt_, "", std::max<Bytes>(largest_, 1), true};
  job_last_ = entry->second;
}

void SaveLedger::NoteEarlyFile(const std::string& path, Bytes size) {
  // Not a model that the job is about to tune, whose adapters are far smaller.
  const bool is_model = Contains(path, "model") || Contains(path, "weights");
  if (saves_ == 0 && SoundsLikeCheckpoint(path) && !is_model) NoteSize(path, size);
}

void SaveLedger::NoteRead(const std::string& path) {
  const auto found = entries_.find(path);
  if (found != entries_.end() && MayBeLoaded(path, found->second) && read_.size() < kMostEntries)
    read_.emplace(found->second.number, found->second);
}

void SaveLedger::NoteMoved(const std::string& from, const std::string& to) {
  std::map<std::string, Entry> moved;
  for (auto at = entries_.lower_bound(from); at != entries_.end() && at->first.starts_with(from);) {
    const auto entry = at++;
    if (!IsWithin(entry->first, from)) continue;
    moved[to + entry->first.substr(from.size())] = entry->second;
    entries_.erase(entry);
  }
  entries_.merge(moved);
}

bool SaveLedger::NoteGone(const std::string& path) {
  bool was_last = false;
  for (auto at = entries_.lower_bound(path); at != entries_.end() && at->first.starts_with(path);) {
    const auto gone = at++;
    if (!IsWithin(gone->first, path)) continue;
    const Entry& entry = gone->second;
    was_last |= entry.is_checkpoint && entry.weights > 0 && !last_checkpoints_.empty() &&
                entry.number == last_checkpoints_.rbegin()->second;
    has_lost_job_last_ |=
        entry.is_checkpoint && entry.weights > 0 && entry.number == job_last_.number;
    entries_.erase(gone);
  }
  return was_last;
}

Resumption SaveLedger::resumption() const {
  if (settled_ || read_.empty()) return settled_.value_or(Resumption::kNone);
  if (job_last_.number <= read_.rbegin()->first) return Resumption::kFromLast;
  const auto is_alike = [&](const auto& read) { return read.second.role == job_last_.role; };
  return std::ranges::any_of(read_, is_alike) ? Resumption::kBehind : Resumption::kFromOtherKind;
}

bool SaveLedger::IsOfLast(const std::string& path) const {
  const auto found = entries_.find(path);
  return found != entries_.end() && found->second.number >= job_last_.number;
}

std::optional<bool> SaveLedger::IsOfCheckpoint(const std::string& path) const {
  const auto found = entries_.find(path);
  return found != entries_.end() ? std::optional(found->second.is_checkpoint) : std::nullopt;
}

bool SaveLedger::Guards(const std::string& path, bool removes, bool has_stepped) const {
  const auto found = entries_.find(path);
  if (found == entries_.end()) return false;
  const Entry& entry = found->second;
  const auto last = last_checkpoints_.find(entry.attempt);
  const bool is_last = last != last_checkpoints_.end() && last->second == entry.number;
  if (MayBeLoaded(path, entry)) return is_last || !removes;
  return entry.attempt < attempt_ && is_last && has_stepped;
}

}  // namespace rankrun
