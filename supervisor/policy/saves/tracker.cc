#include "supervisor/policy/saves/tracker.h"

#include <algorithm>
#include <climits>

#include "supervisor/policy/saves/names.h"

namespace rankrun {

namespace {

constexpr size_t kMostFiles = 4096;
constexpr size_t kMostKinds = 64;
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
// Of the weights of the save before. A writer that gives up closes its file too, so a save that no
// step has followed must come closer.
constexpr double kShareWithSteps = 0.9;
constexpr double kShareWithoutSteps = 0.999;

}  // namespace

void SaveTracker::BeginAttempt() {
  saves_ = {};
  files_.clear();
  trainers_.clear();
  has_stepped_ = has_failed_ = false;
  lost_last_at_.reset();
  last_ended_at_ = {};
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
      MakeRoom(event.path, now);
      return Remove(event.path, now);
    default:
      return Begin(event, now);
  }
}

void SaveTracker::NoteStep(pid_t pid) {
  // What was written before the first step is the job's settings, and what is still open its logs.
  if (!std::exchange(has_stepped_, true)) {
    for (const File& file : std::exchange(files_, {})) ledger_.NoteEarlyFile(file.path, file.size);
    if (!has_ever_stepped_) largest_file_ = 0;
  }
  std::erase_if(files_, [&](const File& file) {
    return file.is_open && file.pid == pid && !file.is_background && IsTextOrTable(file.path);
  });
  uses_torch_ = has_ever_stepped_ = has_stepped_since_write_ = true;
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

// Whether the job has trained since its last write.
bool SaveTracker::HasMovedOn(Instant now) const {
  return has_stepped_ ? has_stepped_since_write_ : now - written_at_ > kPause;
}

// Returns whether it begins a burst.
bool SaveTracker::NoteActivity(const std::string& role, Instant now) {
  if (unrelated_.contains(role)) return false;
  const bool has_moved_on = HasMovedOn(now);
  burst_ += has_moved_on ? 1 : 0;
  written_at_ = now;
  has_stepped_since_write_ = false;
  CountStepsAnew();
  return has_moved_on;
}

void SaveTracker::Begin(const FileEvent& event, Instant now) {
  if (IsLog(event.path)) return;
  File file{event, RoleOf(event.path)};
  NoteActivity(file.role, now);
  file.burst = burst_;
  file.opened_at = file.written_at = now;
  file.is_open = event.kind == FileEvent::Kind::kOpened;
  Place(std::move(file), now);
}

void SaveTracker::Close(const FileEvent& event, Instant now) {
  const auto open = std::ranges::find_if(files_, [&](const File& file) {
    return file.is_open && file.pid == event.pid && file.inode == event.inode;
  });
  if (open == files_.end()) return;
  File file = std::move(*open);
  files_.erase(open);
  if (!has_stepped_) written_at_ = now;  // a long write is no pause
  NoteActivity(file.role, now);
  file.written_at = now;
  file.is_open = file.has_close_failed = event.size < 0;
  if (!file.is_open) file.size = event.size;
  Place(std::move(file), now);
}

// A job that takes away the weights that it wrote some steps ago is about to write the next.
void SaveTracker::MakeRoom(const std::string& path, Instant now) {
  const auto is_taken = [&](const File& file) {
    return IsWithin(file.path, path) && !IsSmall(file) && !SoundsUnfinished(file.path) &&
           !(file.is_background && has_stepped_);
  };
  if (HasMovedOn(now) && std::ranges::any_of(files_, is_taken)) EndSaveBefore(burst_ + 1, now);
}

void SaveTracker::Move(const FileEvent& event, Instant now) {
  MakeRoom(event.from, now);
  const auto stay = std::ranges::stable_partition(
      files_, [&](const File& file) { return !IsWithin(file.path, event.from); });
  Files moved(stay.begin(), stay.end());
  files_.erase(stay.begin(), stay.end());
  if (moved.empty()) {  // as an old save is, to make room for the next
    Begin({.kind = FileEvent::Kind::kAdded, .path = event.path, .pid = event.pid}, now);
    ledger_.NoteMoved(event.from, event.path);
  }
  for (File& file : moved) {
    file.path = event.path + file.path.substr(event.from.size());
    if (IsLog(file.path)) continue;
    file.role = RoleOf(file.path);
    file.is_background |= NoteActivity(file.role, now) || event.is_background;
    file.replaces |= event.replaces;
    file.written_at = now;
    Place(std::move(file), now);
  }
}

void SaveTracker::Remove(const std::string& path, Instant now) {
  if (ledger_.NoteGone(path)) lost_last_at_ = now;
  std::erase_if(files_, [&](const File& file) { return IsWithin(file.path, path); });
}

SaveTracker::Relation SaveTracker::RelationOf(const File& file) const {
  const File* twin = nullptr;  // it had the same role, some steps ago
  bool is_rewrite = false;
  bool is_next_shard = false;
  bool is_sibling = false;
  bool has_weights = false;
  bool is_in_background = false;
  for (const File& old : files_) {
    if (old.burst >= file.burst) continue;
    if (!IsSmall(old)) {
      has_weights = true;
      is_in_background |= old.is_background;
      is_sibling |= old.role == file.role ||
                    (old.role != old.path && NumbersIn(old.path) == NumbersIn(file.path));
    }
    if (old.role != file.role || file.path.ends_with('/')) continue;
    is_rewrite |= old.path == file.path;
    is_next_shard |= file.is_background && IsNextShard(file.path, old.path);
    if (old.path == file.path || old.owner == file.owner) twin = &old;
  }
  if (is_rewrite || (twin != nullptr && !is_next_shard))
    return IsSmall(*twin) ? Relation::kOwnRhythm : Relation::kNextSave;
  if (!has_weights || is_sibling || file.is_open || file.is_background || IsSmall(file))
    return Relation::kSameSave;
  return is_in_background ? Relation::kOtherOutput : Relation::kNextSave;
}

void SaveTracker::Place(File file, Instant now) {
  if (MayHoldWeights(file)) largest_file_ = std::max(largest_file_, file.size);
  const Relation relation = RelationOf(file);
  if (relation == Relation::kNextSave) EndSaveBefore(file.burst, now);
  if (relation == Relation::kOwnRhythm && unrelated_.size() < kMostFiles)
    unrelated_.insert(file.role);
  if (!file.path.ends_with('/')) Remove(file.path, now);
  const bool is_part = relation != Relation::kOtherOutput && !unrelated_.contains(file.role);
  if ((is_part || file.is_open) && files_.size() < kMostFiles) files_.push_back(std::move(file));
}

void SaveTracker::EndSaveBefore(int burst, Instant now) {
  AdoptLateParts();
  const auto later =
      std::ranges::stable_partition(files_, [&](const File& file) { return file.burst < burst; });
  const Files files(files_.begin(), later.begin());
  const File* main = MainOf(files);
  if (main == nullptr || std::ranges::any_of(files, &File::is_being_written)) return;
  files_.erase(files_.begin(), later.begin());
  const Shape* expected = ExpectedFor(files);
  if (std::ranges::none_of(files, &File::is_open) &&
      (expected == nullptr || Fits(files, *expected, true)))
    return Finish(files, now);
  ledger_.AddUnsure(SaveOf(files));
  shapes_.erase(main->role);  // it has failed, or the job's saves have changed
}

// A small file commits the last save if it is in that save's own folder, or came nearer to that save
// than to the next. The next is not whole without its like.
void SaveTracker::AdoptLateParts() {
  const auto first = std::ranges::min_element(
      files_, {}, [&](const File& file) { return IsSmall(file) ? INT_MAX : file.burst; });
  const auto last = shapes_.find(RoleOf(last_main_file_));
  if (first == files_.end() || IsSmall(*first) || last == shapes_.end()) return;
  const std::string folder = FolderOf(last_main_file_);
  const bool is_own_folder = folder != FolderOf(first->path) && RoleOf(first->path) == last->first;
  std::erase_if(files_, [&, burst = first->burst, next_at = first->opened_at](const File& file) {
    const bool is_nearer =
        file.burst < burst && file.written_at - last_ended_at_ < next_at - file.written_at;
    if (!IsSmall(file) || file.is_open || file.path.ends_with('/') ||
        !(is_nearer || (is_own_folder && file.path.starts_with(folder))))
      return false;
    last->second.parts.try_emplace(file.role, Shape::Part{1, 0});
    last->second.is_plain = false;
    return true;
  });
}

void SaveTracker::Finish(const Files& files, Instant now) {
  const Save save = SaveOf(files);
  if (shapes_.size() >= kMostKinds) shapes_.clear();
  Shape& shape = shapes_[RoleOf(save.main_file)] = ShapeOf(files);
  shape.is_checkpoint = ledger_.AddWhole(save);
  if (!shape.is_checkpoint) return;
  last_main_file_ = save.main_file;
  last_ended_at_ = std::ranges::max(files, {}, &File::written_at).written_at;
  lost_last_at_.reset();
  saves_ = {saves_.count + 1, save.name, save.main_file, save.bytes, now - last_ended_at_};
}

bool SaveTracker::MayHoldWeights(const File& file) const {
  return !file.path.ends_with('/') && !(uses_torch_ && IsTextOrTable(file.path));
}

bool SaveTracker::IsSmall(const File& file) const {
  return !MayHoldWeights(file) ||
         (!file.is_open && file.size <= 64 * kKiB && 20 * file.size <= largest_file_);
}

const SaveTracker::File* SaveTracker::MainOf(const Files& files) const {
  const File* main = nullptr;
  for (const File& file : files) {
    if (!IsSmall(file) && (main == nullptr || file.size > main->size)) main = &file;
  }
  return main;
}

Save SaveTracker::SaveOf(const Files& files) const {
  const File& main = *MainOf(files);
  const std::string folder = main.path.substr(0, main.path.rfind('/'));
  Save save{main.path, main.path};
  for (const File& file : files) {
    if (file.is_open || file.path.ends_with('/')) continue;
    if (&file != &main && IsWithin(file.path, folder)) save.name = folder;
    save.bytes += file.size;
    save.files[file.path] = !IsSmall(file) && 10 * file.size >= main.size;
  }
  return save;
}

SaveTracker::Shape SaveTracker::ShapeOf(const Files& files) const {
  Shape shape{.is_plain = true};
  const File& main = *MainOf(files);
  Instant written_at = main.opened_at;
  for (const File& file : files) {
    if (file.burst < main.burst && IsSmall(file)) continue;
    Shape::Part& part = shape.parts[file.role];
    ++part.files;
    part.weights += IsSmall(file) ? 0 : file.size;
    shape.is_plain &= file.burst == main.burst && !file.is_background;
    shape.longest_pause = std::max(shape.longest_pause, file.opened_at - written_at);
    written_at = std::max(written_at, file.written_at);
  }
  return shape;
}

const SaveTracker::Shape* SaveTracker::ExpectedFor(const Files& files) const {
  const File* main = MainOf(files);
  if (main != nullptr && shapes_.contains(main->role)) return &shapes_.at(main->role);
  const auto last = shapes_.find(RoleOf(last_main_file_));
  const auto is_part = [&](const File& file) {
    return (main == nullptr || !IsSmall(file)) && last->second.parts.contains(file.role);
  };
  return last != shapes_.end() && std::ranges::any_of(files, is_part) ? &last->second : nullptr;
}

// A thread that has gone back to training has written all that it meant to, be that best.pt or not.
bool SaveTracker::Fits(const Files& files, const Shape& expected, bool has_stepped) const {
  if (MainOf(files) == nullptr) return false;
  const Shape shape = ShapeOf(files);
  const bool may_lack_parts = has_stepped && expected.is_plain && shape.is_plain;
  const double share = has_stepped ? kShareWithSteps : kShareWithoutSteps;
  const auto has = [&](const auto& entry) {
    const auto& [role, wanted] = entry;
    const auto part = shape.parts.find(role);
    if (part == shape.parts.end()) return may_lack_parts || unrelated_.contains(role);
    return part->second.files >= wanted.files &&
           static_cast<double>(part->second.weights) >= share * static_cast<double>(wanted.weights);
  };
  const auto is_to_go = [&](const File& file) {
    return SoundsUnfinished(file.path) && !expected.parts.contains(file.role);
  };
  return std::ranges::all_of(expected.parts, has) && std::ranges::none_of(files, is_to_go);
}

bool SaveTracker::IsWhole(Instant now) const {
  if (MainOf(files_) == nullptr || std::ranges::any_of(files_, &File::is_open)) return false;
  const Duration quiet = now - written_at_;
  if (const Shape* expected = ExpectedFor(files_))
    return (has_ever_stepped_ ? StepsTaken() > 0 : quiet > kPause) && Fits(files_, *expected, true);
  const auto may_go_on = [](const File& file) { return file.is_background && file.is_thread_alive; };
  const auto is_doubtful = [&](const File& file) {
    return SoundsUnfinished(file.path) || (has_failed_ && !file.is_writer_alive);
  };
  return (!uses_torch_ || (has_ever_stepped_ && StepsTaken() >= kStepsOfATrainer)) &&
         std::ranges::none_of(files_, is_doubtful) &&
         quiet >= (uses_torch_ && std::ranges::any_of(files_, may_go_on) ? kQuietBesideLiveThread
                                                                          : kQuietAfterFirstSave);
}

void SaveTracker::Look(const World& world, Instant now) {
  uses_torch_ |= world.uses_torch;
  has_failed_ = world.has_failed;
  std::map<std::pair<pid_t, pid_t>, bool> lives;
  const auto is_alive = [&](pid_t pid, pid_t thread) {
    const auto [entry, is_new] = lives.try_emplace({pid, thread});
    if (is_new) entry->second = world.is_alive(pid, thread);
    return entry->second;
  };
  if (!has_failed_)
    std::erase_if(trainers_, [&](const auto& one) { return !is_alive(one.first, one.first); });
  for (File& file : files_) {
    file.is_writer_alive = file.is_writer_alive && is_alive(file.pid, file.pid);
    file.is_thread_alive = file.is_writer_alive && is_alive(file.pid, file.thread);
    const Bytes position = file.is_being_written() ? world.position(file.pid, file.fd) : 0;
    if (position > file.size) std::tie(file.size, file.written_at) = std::tie(position, now);
  }
  std::erase_if(files_, [&](const File& file) {
    const Duration age = now - file.opened_at;
    if (!file.is_being_written()) return file.is_open && IsSmall(file) && !has_failed_;
    return age > kLongOpen && (file.size > 0 || age > 20 * kLongOpen) &&
           static_cast<double>(file.size) < kLogBytesPerSecond * ToSeconds(age);
  });
  AdoptLateParts();
  if (IsWhole(now)) Finish(std::exchange(files_, {}), now);
}

std::string SaveTracker::Saving() const {
  const File* main = MainOf(files_);
  const Shape* expected = ExpectedFor(files_);
  if (expected != nullptr && !expected->is_checkpoint) return "";
  return main != nullptr ? main->path : expected != nullptr ? files_.back().path : "";
}

bool SaveTracker::HoldsStop(Instant now) const {
  if (std::ranges::any_of(files_, &File::is_being_written)) return true;
  if (has_failed_ && (std::ranges::any_of(files_, &File::is_open) ||
                      std::ranges::none_of(files_, &File::is_writer_alive)))
    return false;  // it will never be whole
  const Duration quiet = now - std::max(written_at_, lost_last_at_.value_or(Instant()));
  const Shape* expected = ExpectedFor(files_);
  if (expected != nullptr && Fits(files_, *expected, false)) return quiet < kWaitForExtraPart;
  const bool may_go_on = lost_last_at_ || MainOf(files_) != nullptr || !Saving().empty();
  // Between two files, a job may take long to gather the next.
  if (may_go_on && (has_ever_stepped_ || expected != nullptr || lost_last_at_))
    return quiet < std::max(kWaitForMissingPart, expected ? 2 * expected->longest_pause : 0s);
  return !files_.empty() && !has_stepped_since_write_ && quiet < kQuietAfterFirstSave + kWaitForExtraPart;
}

bool SaveTracker::IsReplacing(Duration lately, Instant now) const {
  const auto replaces = [&](const File& file) { return file.replaces && !IsSmall(file); };
  const auto is_recent = [&](const File& file) { return now - file.written_at < lately; };
  return (lost_last_at_ || std::ranges::any_of(files_, replaces)) &&
         std::ranges::any_of(files_, is_recent) && HoldsStop(now);
}

bool SaveTracker::BeginsAnother(const FileEvent& change) const {
  const Shape* expected = ExpectedFor(files_);
  const bool is_complete = expected != nullptr && Fits(files_, *expected, false);
  return std::ranges::any_of(files_, [&, role = RoleOf(change.path)](const File& file) {
    return change.kind != FileEvent::Kind::kRemoved && !file.is_open && !IsSmall(file) &&
           (file.path == change.path || (is_complete && file.role == role));
  });
}

bool SaveTracker::Forbids(const FileEvent& change) const {
  const bool removes = change.kind == FileEvent::Kind::kRemoved;
  // Without steps, what a program writes once may be a cache that it makes at each start.
  return (removes || change.replaces) && (has_ever_stepped_ || ledger_.checkpoints() > 1) &&
         ledger_.resumption() == Resumption::kNone &&
         ledger_.Guards(change.path, removes, has_stepped_ || !has_ever_stepped_);
}

void SaveTracker::EndAttempt(bool succeeded, Instant now) {
  AdoptLateParts();
  if (has_ever_stepped_ && !has_stepped_ && !succeeded && !lost_last_at_) files_.clear();
  const bool is_saving = !Saving().empty();
  const Shape* expected = ExpectedFor(files_);
  Files files = std::exchange(files_, {});
  std::erase_if(files, [&](const File& file) {
    return file.is_open && IsSmall(file) && !(expected && expected->parts.contains(file.role));
  });
  for (File& file : files) file.is_open &= !succeeded || file.has_close_failed;
  const bool was_open = std::ranges::any_of(files, &File::is_open);
  const File* main = MainOf(files);
  if (main != nullptr && !was_open && (succeeded || (expected && Fits(files, *expected, false))))
    return Finish(files, now);
  if (main != nullptr) ledger_.AddUnsure(SaveOf(files));
  saves_.has_overwritten = lost_last_at_.has_value();
  if (!is_saving || (succeeded && !was_open)) return;
  if (!was_open && expected == nullptr) return (void)(saves_.unsure = SaveOf(files).name);
  saves_.is_short = !was_open;
  for (const File& file : files) {
    if ((file.is_open || !was_open) && (main == nullptr || !file.path.ends_with('/')))
      saves_.torn.push_back(file.path);
  }
  std::ranges::sort(saves_.torn);
  saves_.torn.resize(std::min(saves_.torn.size(), kMostNamed));
}

}  // namespace rankrun
