#include "supervisor/policy/saves/ledger.h"

#include <algorithm>

#include "supervisor/policy/saves/names.h"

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
  for (const auto& [path, has_weights] : save.files)
    entries_[path] = {saves_,     attempt_,    RoleOf(save.main_file),
                      save.bytes, has_weights, is_checkpoint};
}

bool SaveLedger::AddWhole(const Save& save) {
  if (!settled_) LearnFromReads();
  const bool is_checkpoint = IsCheckpoint(save.main_file, save.bytes);
  if (is_checkpoint && !last_checkpoints_.contains(attempt_)) NoteFirstCheckpoint(save.main_file);
  Enter(save, is_checkpoint);
  if (!is_checkpoint) return false;
  if (loaded_kinds_.empty()) checkpoint_bytes_ = std::max(checkpoint_bytes_, save.bytes);
  last_checkpoints_[attempt_] = saves_;
  own_last_ = entries_[last_name_ = save.main_file];
  ++checkpoints_;
  return true;
}

// What a job loads is a checkpoint. What it passes over for something older is not.
void SaveLedger::LearnFromReads() {
  if (read_.empty()) return;
  settled_ = resumption();
  checkpoint_bytes_ = 0;
  for (const auto& [number, entry] : read_) {
    loaded_kinds_.insert(entry.kind);
    checkpoint_bytes_ = std::max(checkpoint_bytes_, entry.bytes);
  }
  for (const auto& [path, entry] : entries_) {
    if (entry.is_checkpoint && entry.number > read_.rbegin()->first)
      passed_over_kinds_.insert(entry.kind);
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

bool SaveLedger::IsCheckpoint(const std::string& main_file, Bytes bytes) const {
  const std::string kind = RoleOf(main_file);
  return loaded_kinds_.contains(kind) ||
         (!passed_over_kinds_.contains(kind) && 2 * bytes >= checkpoint_bytes_);
}

void SaveLedger::NoteJobSave(const std::string& main_file) {
  has_lost_job_last_ = false;
  if (main_file == last_name_) return (void)(job_last_ = own_last_);
  const auto [entry, is_new] = entries_.try_emplace(main_file);
  if (is_new || entry->second.kind.empty())
    entry->second = {saves_, attempt_, "", checkpoint_bytes_, true, true};
  job_last_ = entry->second;
}

void SaveLedger::NoteEarlyFile(const std::string& path, Bytes size) {
  if (saves_ == 0 && SoundsLikeCheckpoint(path))
    checkpoint_bytes_ = std::max(checkpoint_bytes_, size);
}

void SaveLedger::NoteRead(const std::string& path) {
  const auto found = entries_.find(path);
  if (found == entries_.end()) return;
  const Entry& entry = found->second;
  if (entry.has_weights && entry.attempt < attempt_ &&
      (entry.is_checkpoint || 10 * entry.bytes >= checkpoint_bytes_ || SoundsLikeCheckpoint(path)))
    read_[entry.number] = entry;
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
    was_last |= entry.is_checkpoint && entry.has_weights && !last_checkpoints_.empty() &&
                entry.number == last_checkpoints_.rbegin()->second;
    has_lost_job_last_ |=
        entry.is_checkpoint && entry.has_weights && entry.number == job_last_.number;
    entries_.erase(gone);
  }
  return was_last;
}

Resumption SaveLedger::resumption() const {
  if (settled_ || read_.empty()) return settled_.value_or(Resumption::kNone);
  const auto& [number, read] = *read_.rbegin();
  if (job_last_.number <= number) return Resumption::kFromLast;
  return job_last_.kind == read.kind ? Resumption::kBehind : Resumption::kFromOtherKind;
}

bool SaveLedger::IsOfLast(const std::string& path) const {
  const auto found = entries_.find(path);
  return found != entries_.end() && found->second.number >= job_last_.number;
}

bool SaveLedger::Guards(const std::string& path, bool removes, bool has_stepped) const {
  const auto found = entries_.find(path);
  if (found == entries_.end()) return false;
  const Entry& entry = found->second;
  const auto last = last_checkpoints_.find(entry.attempt);
  const bool is_last = last != last_checkpoints_.end() && last->second == entry.number;
  return entry.is_checkpoint && entry.attempt < attempt_ &&
         (entry.has_weights ? is_last || !removes : is_last && has_stepped);
}

}  // namespace rankrun
