#include "supervisor/diagnose/saves/tracker.h"

#include <algorithm>
#include <climits>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "supervisor/diagnose/saves/names.h"

namespace rankrun {

namespace {

constexpr size_t kMostFiles = 4096;
constexpr size_t kMostNamed = 8;
constexpr int kStepsOfATrainer = 2;
// In a program that has no steps, this much time stands for one.
constexpr Duration kPause = 100ms;
// After a save that lacks nothing, the job may still add best.pt or the like.
constexpr Duration kWaitForExtraPart = 500ms;
// A first save has no shape to go by. A thread that is still there may have more to write.
constexpr Duration kQuietAfterFirstSave = 3s;
constexpr Duration kQuietBesideLiveThread = 1min;
constexpr Duration kWaitForMissingPart = 10s;
// A file that has been open this long, and has grown this slowly, is a log.
constexpr Duration kLongOpen = 30s;
constexpr double kLogBytesPerSecond = 100 * kKiB;

}  // namespace

void SaveTracker::BeginAttempt(bool has_other_ranks) {
  if (has_other_ranks) shapes_.NoteOtherRanks();
  saves_ = {};
  files_.clear();
  trainers_.clear();
  stepped_since_write_.clear();
  has_stepped_ = has_failed_ = false;
  lost_last_at_ = removed_at_ = std::nullopt;
  ledger_.BeginAttempt();
}

void SaveTracker::Add(const FileEvent& event, Instant now) {
  switch (event.kind) {
    case FileEvent::Kind::kStep:
      return NoteStep(event.pid);
    case FileEvent::Kind::kRead:
      if (!has_stepped_) ledger_.NoteEarlyFile(event.path, event.size);
      return ledger_.NoteRead(event.path);
    case FileEvent::Kind::kClosed:
      return Close(event, now);
    case FileEvent::Kind::kMoved:
      return Move(event, now);
    case FileEvent::Kind::kRemoved:
      MakeRoom(event.path, event.owner, now);
      if (!IsLog(event.path)) std::tie(removed_at_, remover_) = std::tie(now, event.owner);
      return Remove(event.path, now);
    default:
      return Begin(event, now);
  }
}

void SaveTracker::NoteStep(pid_t pid) {
  // What was written before the first step is the job's settings, and what is still open its logs.
  if (!std::exchange(has_stepped_, true)) {
    for (const WrittenFile& file : std::exchange(files_, {}))
      ledger_.NoteEarlyFile(file.path, file.size);
    if (!has_ever_stepped_) shapes_.ForgetSizes();
  }
  std::erase_if(files_, [&](const WrittenFile& file) {
    return file.is_open && file.pid == pid && !file.is_background && IsTextOrTable(file.path);
  });
  if (pid == remover_ || !trainers_.contains(remover_)) removed_at_.reset();
  stepped_since_write_.insert(pid);
  shapes_.NoteTorch();
  has_ever_stepped_ = true;
  Trainer& trainer = trainers_[pid];
  trainer.steps = std::min(trainer.steps + 1, kStepsOfATrainer);
  trainer.new_steps = std::min(trainer.new_steps + 1, kStepsOfATrainer);
}

int SaveTracker::StepsTaken() const {
  int fewest = INT_MAX;
  for (const auto& [pid, trainer] : trainers_) {
    if (trainer.steps >= kStepsOfATrainer) fewest = std::min(fewest, trainer.new_steps);
  }
  return fewest == INT_MAX && has_ever_stepped_ ? 0 : fewest;
}

void SaveTracker::CountStepsAnew() {
  for (auto& [pid, trainer] : trainers_) trainer.new_steps = 0;
}

// Whether that rank has trained since the job's last write. Its peers may run ahead into their next
// backward pass while it saves, which proves nothing.
bool SaveTracker::HasMovedOn(int owner, Instant now) const {
  if (!has_stepped_) return now - written_at_ > kPause;
  return trainers_.contains(owner) ? stepped_since_write_.contains(owner)
                                   : !stepped_since_write_.empty();
}

// Returns whether its rank has moved on.
bool SaveTracker::NoteActivity(const WrittenFile& file, Instant now) {
  if (shapes_.IsUnrelated(file)) return false;
  const bool has_moved_on = HasMovedOn(file.owner, now);
  // Steps that are replayed from a CUDA graph are not seen.
  if (has_moved_on || now - written_at_ > kWaitForMissingPart) ++burst_;
  if (has_moved_on) stepped_burst_ = burst_;
  written_at_ = now;
  stepped_since_write_.clear();
  CountStepsAnew();
  return has_moved_on;
}

void SaveTracker::Begin(const FileEvent& event, Instant now) {
  if (IsLog(event.path)) return;
  WrittenFile file{event, RoleOf(event.path)};
  NoteActivity(file, now);
  file.burst = burst_;
  file.opened_at = file.written_at = now;
  file.is_open = event.kind == FileEvent::Kind::kOpened;
  Place(std::move(file), now);
}

void SaveTracker::Close(const FileEvent& event, Instant now) {
  const auto open = std::ranges::find_if(files_, [&](const WrittenFile& file) {
    return file.is_open && file.pid == event.pid && file.inode == event.inode;
  });
  if (open == files_.end()) return;
  WrittenFile file = std::move(*open);
  files_.erase(open);
  written_at_ = now;  // a long write is no pause
  NoteActivity(file, now);
  file.written_at = now;
  file.is_open = file.has_close_failed = event.size < 0;
  if (!file.is_open) file.size = event.size;
  Place(std::move(file), now);
}

// A job that takes away the weights that it wrote some steps ago is about to write the next.
void SaveTracker::MakeRoom(const std::string& path, int owner, Instant now) {
  const auto is_taken = [&](const WrittenFile& file) {
    return IsWithin(file.path, path) && !shapes_.IsSmall(file) && !SoundsUnfinished(file.path) &&
           !(file.is_background && has_stepped_);
  };
  if (HasMovedOn(owner, now) && std::ranges::any_of(files_, is_taken))
    EndSaveBefore(burst_ + 1, now);
}

void SaveTracker::Move(const FileEvent& event, Instant now) {
  MakeRoom(event.from, event.owner, now);
  const auto stay = std::stable_partition(
      files_.begin(), files_.end(),
      [&](const WrittenFile& file) { return !IsWithin(file.path, event.from); });
  WrittenFiles moved(stay, files_.end());
  files_.erase(stay, files_.end());
  if (moved.empty()) {  // as an old save is, to make room for the next
    Begin({.kind = FileEvent::Kind::kAdded,
           .path = event.path,
           .pid = event.pid,
           .owner = event.owner},
          now);
    ledger_.NoteMoved(event.from, event.path);
  }
  for (WrittenFile& file : moved) {
    file.path = event.path + file.path.substr(event.from.size());
    if (IsLog(file.path)) continue;
    file.role = RoleOf(file.path);
    file.is_background |= NoteActivity(file, now) || event.is_background;
    file.replaces |= event.replaces;
    file.written_at = now;
    Place(std::move(file), now);
  }
}

void SaveTracker::Remove(const std::string& path, Instant now) {
  if (ledger_.NoteGone(path)) lost_last_at_ = now;
  std::erase_if(files_, [&](const WrittenFile& file) { return IsWithin(file.path, path); });
}

void SaveTracker::Place(WrittenFile file, Instant now) {
  using Relation = SaveShapes::Relation;
  const Relation relation = shapes_.Relate(file, files_, stepped_burst_);
  if (relation == Relation::kNextSave) EndSaveBefore(file.burst, now);
  if (!file.path.ends_with('/')) Remove(file.path, now);
  const bool is_part = relation != Relation::kOtherOutput && !shapes_.IsUnrelated(file);
  if (files_.size() == kMostFiles)
    std::erase_if(files_, [&](const WrittenFile& old) {
      return old.burst < file.burst && shapes_.IsSmall(old);
    });
  if ((is_part || file.is_open) && files_.size() < kMostFiles) files_.push_back(std::move(file));
}

void SaveTracker::EndSaveBefore(int burst, Instant now) {
  shapes_.AdoptLateParts(files_);
  const auto later = std::stable_partition(
      files_.begin(), files_.end(), [&](const WrittenFile& file) { return file.burst < burst; });
  const WrittenFiles files(files_.begin(), later);
  const WrittenFile* main = shapes_.MainOf(files);
  if (main == nullptr || std::ranges::any_of(files, &WrittenFile::is_being_written)) return;
  files_.erase(files_.begin(), later);
  const SaveShape* expected = shapes_.ExpectedFor(files);
  if (std::ranges::none_of(files, &WrittenFile::is_open) &&
      (expected == nullptr || shapes_.Fits(files, *expected, true)))
    return Finish(files, now);
  ledger_.AddUnsure(shapes_.SaveOf(files));
  shapes_.NoteShort(*main);
}

void SaveTracker::Finish(const WrittenFiles& files, Instant now) {
  const Save save = shapes_.SaveOf(files);
  const bool is_checkpoint = ledger_.AddWhole(save);
  shapes_.NoteWhole(files, is_checkpoint);
  ++finished_;
  if (!is_checkpoint) return;
  const Instant ended_at = std::ranges::max(files, {}, &WrittenFile::written_at).written_at;
  lost_last_at_ = removed_at_ = std::nullopt;
  whole_at_ = ended_at;
  saves_ = {saves_.count + 1, save.name,      save.main_file,
            save.bytes,       now - ended_at, shapes_.MainOf(files)->steps};
}

bool SaveTracker::IsWhole(Instant now) const {
  if (shapes_.MainOf(files_) == nullptr || std::ranges::any_of(files_, &WrittenFile::is_open))
    return false;
  const Duration quiet = now - written_at_;
  if (const SaveShape* expected = shapes_.ExpectedFor(files_))
    return (has_ever_stepped_ ? StepsTaken() > 0 : quiet > kPause) &&
           shapes_.Fits(files_, *expected, true);
  const auto may_go_on = [](const WrittenFile& file) {
    return file.is_background && file.is_thread_alive;
  };
  const auto is_doubtful = [&](const WrittenFile& file) {
    // If its name has a number, the rank that has failed may have owed one like it.
    return SoundsUnfinished(file.path) ||
           (has_failed_ && (!file.is_writer_alive || file.role != file.path));
  };
  return (!shapes_.uses_torch() || (has_ever_stepped_ && StepsTaken() >= kStepsOfATrainer)) &&
         std::ranges::none_of(files_, is_doubtful) &&
         quiet >= (shapes_.uses_torch() && std::ranges::any_of(files_, may_go_on)
                       ? kQuietBesideLiveThread
                       : kQuietAfterFirstSave);
}

Writers SaveTracker::Watched() const {
  Writers writers;
  for (const auto& [pid, trainer] : trainers_) writers.have_ended[{pid, pid}];
  for (const WrittenFile& file : files_) {
    writers.have_ended[{file.pid, file.pid}] = writers.have_ended[{file.pid, file.thread}] = false;
    if (file.is_being_written()) writers.positions[{file.pid, file.fd}];
  }
  return writers;
}

void SaveTracker::Review(const Writers& writers, bool uses_torch, bool has_failed, Instant now) {
  if (uses_torch) shapes_.NoteTorch();
  has_failed_ = has_failed;
  const auto is_alive = [&](pid_t pid, pid_t thread) {
    return !writers.have_ended.contains({pid, thread}) || !writers.have_ended.at({pid, thread});
  };
  if (!has_failed_)
    std::erase_if(trainers_, [&](const auto& one) { return !is_alive(one.first, one.first); });
  for (WrittenFile& file : files_) {
    file.is_writer_alive = file.is_writer_alive && is_alive(file.pid, file.pid);
    file.is_thread_alive = file.is_writer_alive && is_alive(file.pid, file.thread);
    const std::pair descriptor(file.pid, file.fd);
    const Bytes position = file.is_being_written() && writers.positions.contains(descriptor)
                               ? writers.positions.at(descriptor)
                               : 0;
    if (position > file.size) std::tie(file.size, file.written_at) = std::tie(position, now);
  }
  std::erase_if(files_, [&](const WrittenFile& file) {
    const Duration age = now - file.opened_at;
    if (!file.is_being_written()) return file.is_open && shapes_.IsSmall(file) && !has_failed_;
    return age > kLongOpen && (file.size > 0 || age > 20 * kLongOpen) &&
           static_cast<double>(file.size) < kLogBytesPerSecond * ToSeconds(age);
  });
  shapes_.AdoptLateParts(files_);
  if (IsWhole(now)) Finish(std::exchange(files_, {}), now);
}

std::string SaveTracker::Saving() const {
  const WrittenFile* main = shapes_.MainOf(files_);
  const SaveShape* expected = shapes_.ExpectedFor(files_);
  if (expected != nullptr && !expected->is_checkpoint) return "";
  return main != nullptr ? main->path : expected != nullptr ? files_.back().path : "";
}

bool SaveTracker::HoldsStop(Instant now) const {
  if (std::ranges::any_of(files_, &WrittenFile::is_being_written)) return true;
  if (has_failed_ && (std::ranges::any_of(files_, &WrittenFile::is_open) ||
                      std::ranges::none_of(files_, &WrittenFile::is_writer_alive)))
    return false;  // it will never be whole
  const Duration quiet = now - std::max(written_at_, lost_last_at_.value_or(Instant()));
  const SaveShape* expected = shapes_.ExpectedFor(files_);
  if (expected != nullptr && shapes_.Fits(files_, *expected, false))
    return quiet < kWaitForExtraPart;
  // What it has just removed may be an earlier run's save, to make room for the next.
  if (removed_at_ && now - *removed_at_ < kQuietAfterFirstSave) return true;
  const bool may_go_on = lost_last_at_ || shapes_.MainOf(files_) != nullptr || !Saving().empty();
  // Between two files, a job may take long to gather the next.
  if (may_go_on && (has_ever_stepped_ || expected != nullptr || lost_last_at_))
    return quiet < std::max(kWaitForMissingPart, expected ? 2 * expected->longest_pause : 0s);
  return !files_.empty() && !(has_stepped_ && HasMovedOn(files_.back().owner, now)) &&
         quiet < kQuietAfterFirstSave + kWaitForExtraPart;
}

bool SaveTracker::IsReplacing(Duration lately, Instant now) const {
  const auto replaces = [&](const WrittenFile& file) {
    return file.replaces && !shapes_.IsSmall(file);
  };
  const auto is_recent = [&](const WrittenFile& file) { return now - file.written_at < lately; };
  return (lost_last_at_ || std::ranges::any_of(files_, replaces)) &&
         std::ranges::any_of(files_, is_recent) && HoldsStop(now);
}

bool SaveTracker::BeginsAnother(const FileEvent& change) const {
  const SaveShape* expected = shapes_.ExpectedFor(files_);
  const bool is_complete = expected != nullptr && shapes_.Fits(files_, *expected, false);
  return std::ranges::any_of(files_, [&, role = RoleOf(change.path)](const WrittenFile& file) {
    return change.kind != FileEvent::Kind::kRemoved && !file.is_open && !shapes_.IsSmall(file) &&
           (file.path == change.path || (is_complete && file.role == role));
  });
}

bool SaveTracker::Forbids(const FileEvent& change, bool is_last_damaged) const {
  const bool removes = change.kind == FileEvent::Kind::kRemoved;
  // Without steps, what a program writes once may be a cache that it makes at each start.
  return (removes || change.replaces) && (has_ever_stepped_ || ledger_.checkpoints() > 1) &&
         // Half a save is worth nothing, but the best model so far stands alone.
         (!is_last_damaged || !ledger_.IsOfLast(change.path) || Contains(change.path, "best")) &&
         ledger_.resumption() == Resumption::kNone &&
         ledger_.Guards(change.path, removes, has_stepped_ || !has_ever_stepped_);
}

SaveTracker::Stake SaveTracker::StakeIn(const FileEvent& change) const {
  const WrittenFile old{change, RoleOf(change.path)};
  if (!change.replaces || !change.truncates || shapes_.IsUnrelated(old) ||
      SoundsUnfinished(change.path))
    return Stake::kNone;
  const bool is_named = SoundsLikeCheckpoint(change.path);
  const std::optional<bool> is_known = ledger_.IsOfCheckpoint(change.path);
  const WrittenFile* main = shapes_.MainOf(files_);
  // Of an earlier run's files, only their names and sizes are known.
  if (!shapes_.IsSmall(old) &&
      (is_named || is_known.value_or(change.size > 64 * kKiB || SoundsLikeWeights(change.path) ||
                                     (main != nullptr && main->path == change.path))))
    return Stake::kWeights;
  const bool trains = has_stepped_ || !shapes_.uses_torch();
  return trains && (is_known ? *is_known && ledger_.IsOfLast(change.path)
                             : is_named || main != nullptr)
             ? Stake::kPart
             : Stake::kNone;
}

void SaveTracker::EndAttempt(bool succeeded, Instant now) {
  std::vector<std::string> last_written;
  for (const WrittenFile& file : files_) {
    if (!shapes_.IsSmall(file) && last_written.size() < kMostLastWritten)
      last_written.push_back(file.path);
  }
  JudgeLastFiles(succeeded, now);
  saves_.last_written = std::move(last_written);
}

void SaveTracker::JudgeLastFiles(bool succeeded, Instant now) {
  shapes_.AdoptLateParts(files_);
  if (has_ever_stepped_ && !has_stepped_ && !succeeded && !lost_last_at_) files_.clear();
  const bool is_saving = !Saving().empty();
  const SaveShape* expected = shapes_.ExpectedFor(files_);
  WrittenFiles files = std::exchange(files_, {});
  std::erase_if(files, [&](const WrittenFile& file) {
    return file.is_open && shapes_.IsSmall(file) &&
           !(expected && expected->parts.contains(file.role));
  });
  for (WrittenFile& file : files) file.is_open &= !succeeded || file.has_close_failed;
  const bool was_open = std::ranges::any_of(files, &WrittenFile::is_open);
  const WrittenFile* main = shapes_.MainOf(files);
  if (main != nullptr && !was_open &&
      (succeeded || (expected && shapes_.Fits(files, *expected, false))))
    return Finish(files, now);
  if (main != nullptr) ledger_.AddUnsure(shapes_.SaveOf(files));
  saves_.has_overwritten = lost_last_at_.has_value();
  if (!is_saving || (succeeded && !was_open)) return;
  if (!was_open && expected == nullptr) return (void)(saves_.unsure = shapes_.SaveOf(files).name);
  saves_.is_short = !was_open;
  for (const WrittenFile& file : files) {
    if ((file.is_open || !was_open) && (main == nullptr || !file.path.ends_with('/')))
      saves_.torn.push_back(file.path);
  }
  std::ranges::sort(saves_.torn);
  saves_.torn.resize(std::min(saves_.torn.size(), kMostNamed));
}

}  // namespace rankrun
