#include "supervisor/diagnose/saves/shapes.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "base/text.h"
#include "supervisor/diagnose/saves/names.h"

namespace rankrun {

namespace {

constexpr size_t kMostKinds = 64;
constexpr size_t kMostUnrelated = 4096;
// Of the weights of the save before. A writer that gives up closes its file too, so a save that no
// step has followed must come closer.
constexpr double kShareWithSteps = 0.9;
constexpr double kShareWithoutSteps = 0.999;

}  // namespace

SaveShapes::Relation SaveShapes::Relate(const WrittenFile& file, const WrittenFiles& files,
                                        int stepped_burst) {
  if (MayHoldWeights(file)) largest_file_ = std::max(largest_file_, file.size);
  const WrittenFile* twin = nullptr;  // it had the same role, some steps ago
  bool is_rewrite = false;
  bool is_next_shard = false;
  bool is_sibling = false;
  bool has_weights = false;
  bool is_in_background = false;
  for (const WrittenFile& old : files) {
    if (old.burst >= file.burst) continue;
    const bool has_stepped = old.burst < stepped_burst;
    if (!IsSmall(old)) {
      has_weights |= has_stepped;
      is_in_background |= old.is_background;
      is_sibling |= old.role == file.role ||
                    (old.role != old.path && NumbersIn(old.path) == NumbersIn(file.path));
    }
    if (old.role != file.role || file.path.ends_with('/')) continue;
    is_rewrite |= old.path == file.path;
    is_next_shard |= (file.is_background || !has_stepped) && IsNextShard(file.path, old.path);
    if (old.path == file.path || old.owner == file.owner) twin = &old;
  }
  if (twin != nullptr && (is_rewrite || !is_next_shard)) {
    if (!IsSmall(*twin)) return Relation::kNextSave;
    if (FolderOf(twin->path) != FolderOf(file.path)) return Relation::kSameSave;  // each has one
    if (unrelated_.size() < kMostUnrelated) unrelated_.insert(file.role);
    return Relation::kOtherOutput;
  }
  if (!has_weights || is_sibling || file.is_open || file.is_background || IsSmall(file))
    return Relation::kSameSave;
  return is_in_background ? Relation::kOtherOutput : Relation::kNextSave;
}

// A small file commits the last save if it is in that save's own folder, or came nearer to that
// save than to the next. The next is not whole without its like.
void SaveShapes::AdoptLateParts(WrittenFiles& files) {
  const auto first = std::ranges::min_element(
      files, {}, [&](const WrittenFile& file) { return IsSmall(file) ? INT_MAX : file.burst; });
  const auto last = shapes_.find(RoleOf(last_main_file_));
  if (first == files.end() || IsSmall(*first) || last == shapes_.end()) return;
  const std::string folder = FolderOf(last_main_file_);
  const bool is_own_folder = folder != FolderOf(first->path) && RoleOf(first->path) == last->first;
  std::erase_if(
      files, [&, burst = first->burst, next_at = first->opened_at](const WrittenFile& file) {
        const bool is_nearer =
            file.burst < burst && file.written_at - last_ended_at_ < next_at - file.written_at;
        if (!IsSmall(file) || file.is_open || file.path.ends_with('/') ||
            !(is_nearer || (is_own_folder && file.path.starts_with(folder))))
          return false;
        last->second.parts.try_emplace(file.role, SaveShape::Part{1, 0});
        last->second.is_plain = last->second.is_in_doubt = false;
        return true;
      });
}

bool SaveShapes::MayHoldWeights(const WrittenFile& file) const {
  return !file.path.ends_with('/') && !(uses_torch_ && IsTextOrTable(file.path));
}

bool SaveShapes::IsSmall(const WrittenFile& file) const {
  return !MayHoldWeights(file) ||
         (!file.is_open && file.size <= 64 * kKiB && 20 * file.size <= largest_file_);
}

const WrittenFile* SaveShapes::MainOf(const WrittenFiles& files) const {
  const WrittenFile* main = nullptr;
  for (const WrittenFile& file : files) {
    if (!IsSmall(file) && (main == nullptr || file.size > main->size)) main = &file;
  }
  return main;
}

Save SaveShapes::SaveOf(const WrittenFiles& files) const {
  const WrittenFile& main = *MainOf(files);
  const std::string folder = main.path.substr(0, main.path.rfind('/'));
  Save save{main.path, main.path};
  for (const WrittenFile& file : files) {
    if (file.is_open || file.path.ends_with('/')) continue;
    if (&file != &main && IsWithin(file.path, folder)) save.name = folder;
    save.bytes += file.size;
    save.files[file.path] = !IsSmall(file) && 10 * file.size >= main.size ? file.size : 0;
  }
  return save;
}

SaveShape SaveShapes::ShapeOf(const WrittenFiles& files) const {
  SaveShape shape{.is_plain = true};
  const WrittenFile& main = *MainOf(files);
  Instant written_at = main.opened_at;
  for (const WrittenFile& file : files) {
    if (file.burst < main.burst && IsSmall(file)) continue;
    SaveShape::Part& part = shape.parts[file.role];
    ++part.files;
    part.weights += IsSmall(file) ? 0 : file.size;
    shape.is_plain &= file.burst == main.burst && !file.is_background;
    shape.longest_pause = std::max(shape.longest_pause, file.opened_at - written_at);
    written_at = std::max(written_at, file.written_at);
  }
  return shape;
}

const SaveShape* SaveShapes::ExpectedFor(const WrittenFiles& files) const {
  const WrittenFile* main = MainOf(files);
  if (main != nullptr && shapes_.contains(main->role)) return &shapes_.at(main->role);
  const auto last = shapes_.find(RoleOf(last_main_file_));
  const auto is_part = [&](const WrittenFile& file) {
    return (main == nullptr || !IsSmall(file)) && last->second.parts.contains(file.role);
  };
  return last != shapes_.end() && std::ranges::any_of(files, is_part) ? &last->second : nullptr;
}

// A thread that has gone back to training has written all that it meant to, be that best.pt or not.
bool SaveShapes::Fits(const WrittenFiles& files, const SaveShape& expected,
                      bool has_stepped) const {
  if (MainOf(files) == nullptr) return false;
  const SaveShape shape = ShapeOf(files);
  const bool may_lack_parts = has_stepped && expected.is_plain && shape.is_plain;
  const double share = has_stepped ? kShareWithSteps : kShareWithoutSteps;
  const auto has = [&](const auto& entry) {
    const auto& [role, wanted] = entry;
    const auto part = shape.parts.find(role);
    // Any node may be the one that makes a folder, and best.pt is written only now and then.
    if (part == shape.parts.end())
      return may_lack_parts || role.ends_with('/') || unrelated_.contains(role) ||
             (wanted.weights > 0 && IsWholeByItself(role) &&
              (Contains(role, "best") || IsWholeByItself(MainOf(files)->path)));
    if (has_stepped && expected.is_of_other_ranks) return true;
    return part->second.files >= wanted.files &&
           static_cast<double>(part->second.weights) >= share * static_cast<double>(wanted.weights);
  };
  const auto is_to_go = [&](const WrittenFile& file) {
    return SoundsUnfinished(file.path) && !expected.parts.contains(file.role);
  };
  return std::ranges::all_of(expected.parts, has) && std::ranges::none_of(files, is_to_go);
}

void SaveShapes::NoteOtherRanks() {
  for (auto& [role, shape] : shapes_) shape.is_of_other_ranks = true;
}

bool SaveShapes::HasIndependentParts() const {
  const auto last = shapes_.find(RoleOf(last_main_file_));
  return last != shapes_.end() && std::ranges::all_of(last->second.parts, [](const auto& part) {
           return IsWholeByItself(part.first);
         });
}

void SaveShapes::NoteWhole(const WrittenFiles& files, bool is_checkpoint) {
  if (shapes_.size() >= kMostKinds) shapes_.clear();
  const WrittenFile& main = *MainOf(files);
  (shapes_[main.role] = ShapeOf(files)).is_checkpoint = is_checkpoint;
  if (!is_checkpoint) return;
  last_main_file_ = main.path;
  last_ended_at_ = std::ranges::max(files, {}, &WrittenFile::written_at).written_at;
}

// Its commit file may be yet to come. If that never does, the job's saves have changed.
void SaveShapes::NoteShort(const WrittenFile& main) {
  const auto shape = shapes_.find(main.role);
  if (shape == shapes_.end()) return;
  if (shape->second.is_checkpoint) last_main_file_ = main.path;
  if (std::exchange(shape->second.is_in_doubt, true)) shapes_.erase(shape);
}

}  // namespace rankrun
