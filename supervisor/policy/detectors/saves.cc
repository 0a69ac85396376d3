#include "supervisor/policy/detectors/saves.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace rankrun {

namespace {

constexpr size_t kMostFiles = 16384;
constexpr int kStepsOfATrainer = 3;
// A file that has been open this long, and has grown this slowly, is a log.
constexpr Duration kLongOpen = 30s;
constexpr double kLogBytesPerSecond = 100 * kKiB;

bool IsLog(const std::string& path) {
  constexpr std::array kEndings = {".log",  ".out",  ".err",  ".csv",   ".tsv", ".jsonl",
                                   ".yaml", ".yml",  ".lock", ".wandb", ".png", ".jpg",
                                   ".svg",  ".html", ".py",   ".pyc"};
  return Contains(path, "tfevents") || Contains(path, "__pycache__/") ||
         Contains("/" + path, "/wandb/") ||
         std::ranges::any_of(kEndings, [&](const char* ending) { return path.ends_with(ending); });
}

}  // namespace

void SaveTracker::BeginAttempt() {
  state_ = {};
  files_.clear();
  steps_.clear();
  has_stepped_ = false;
  read_.clear();
  written_.clear();
}

void SaveTracker::Add(const FileEvent& event, Instant now) {
  using enum FileEvent::Kind;
  const auto known = files_.find(event.inode);
  if (event.kind == kMovedFolder) {  // as a save is, once it is whole
    for (auto& [inode, file] : files_)
      file.path =
          event.path + file.path.substr(std::min(file.path.find('/', event.path.rfind('/') + 1),
                                                 file.path.size()));
  } else if (IsLog(event.path)) {
    files_.erase(event.inode);
  } else if (event.kind == kRead) {
    if (written_.contains(event.path) || read_.size() >= kMostFiles) return;
    read_.insert(event.path);
    state_.saves.was_read = true;
  } else if (event.kind == kClosed) {
    if (known == files_.end()) return;
    known->second.fd.reset();
    known->second.size = event.size;
    NoteWritten(known->second, now);
  } else if (files_.size() < kMostFiles) {
    if (files_.empty()) much_written_at_ = now;
    written_at_ = now;
    File& file = files_[event.inode];
    if (event.kind == kOpened) file = {.writer = event.pid, .fd = event.fd, .opened_at = now};
    file.path = event.path;
    file.writer = event.pid;
    file.size = event.size;
    if (!file.fd) NoteWritten(file, now);
  }
}

void SaveTracker::NoteWritten(const File& file, Instant now) {
  if (sizes_.size() >= kMostFiles) sizes_.clear();
  if (written_.size() < kMostFiles) written_.insert(file.path);
  sizes_[file.path] = file.size;
  largest_ = std::max(largest_, file.size);
  written_at_ = now;
  if (IsMinor(file.size)) return;
  much_written_at_ = now;
  for (auto& [process, steps] : steps_) steps.since_write = 0;
}

void SaveTracker::NoteStep(int64_t process) {
  // What was written before the first step is the job's settings, and what is still open its logs.
  if (!std::exchange(has_stepped_, true)) {
    files_.clear();
    if (last_bytes_ == 0) largest_ = 0;
  }
  ++steps_[process].all;
  ++steps_[process].since_write;
}

void SaveTracker::NoteGone(const std::function<bool(int64_t)>& is_gone) {
  std::erase_if(steps_, [&](const auto& entry) { return is_gone(entry.first); });
}

// Not a small file that is written again and again, such as a status.
bool SaveTracker::Matters(const File& file) const {
  const auto before = sizes_.find(file.path);
  return file.fd ? before == sizes_.end() || !IsMinor(before->second) : !IsMinor(file.size);
}

Bytes SaveTracker::TotalSize() const {
  Bytes total = 0;
  for (const auto& [inode, file] : files_) total += file.size;
  return total;
}

bool SaveTracker::IsShorterThanLast() const {
  return files_.size() < last_paths_.size() || TotalSize() < last_bytes_ / 10 * 9;
}

bool SaveTracker::HasEnded(bool is_stopping, Instant now) const {
  if (std::ranges::any_of(
          files_, [](const auto& one) { return one.second.fd && !one.second.is_abandoned; }))
    return false;
  const Duration quiet = now - much_written_at_;
  if (now - written_at_ < 100ms && quiet < 2s) return false;
  if (!has_stepped_) {
    // A program may exit without closing its files, and one that has crashed is soon known to have.
    if (std::ranges::any_of(files_, [](const auto& one) { return one.second.is_abandoned; }))
      return !is_stopping && quiet >= 10s;
    return quiet >= (last_bytes_ == 0 ? 1s : IsShorterThanLast() ? 3s : 300ms);
  }
  bool has_trainers = false;
  for (const auto& [process, steps] : steps_) {
    if (steps.all < kStepsOfATrainer) continue;
    if (steps.since_write < 2) return false;
    has_trainers = true;
  }
  // The steps prove nothing of a save that is made in the background.
  return has_trainers && quiet >= (last_bytes_ == 0 ? 300ms : IsShorterThanLast() ? 3s : 0s);
}

void SaveTracker::Look(const Progress& progress, bool is_stopping, Instant now) {
  bool has_writers = false;
  bool is_writing = false;
  std::map<pid_t, bool> lives;
  for (auto next = files_.begin(); next != files_.end();) {
    File& file = next->second;
    if (file.fd) {
      const std::optional<Bytes> written = progress(file.writer, *file.fd);
      file.is_abandoned = !written;
      file.size = std::max(file.size, written.value_or(0));
      const Duration age = now - file.opened_at;
      if (written && age > kLongOpen &&
          static_cast<double>(*written) < kLogBytesPerSecond * ToSeconds(age) &&
          (*written > 0 || age > 20 * kLongOpen)) {
        next = files_.erase(next);
        continue;
      }
    }
    if (!lives.contains(file.writer)) lives[file.writer] = progress(file.writer, -1).has_value();
    has_writers |= Matters(file) && lives[file.writer];
    is_writing |= Matters(file) && file.fd && !file.is_abandoned;
    ++next;
  }
  if (!files_.empty() && HasEnded(is_stopping, now)) Finish(now);
  state_.saves.is_saving =
      std::ranges::any_of(files_, [&](const auto& one) { return Matters(one.second); });
  // Between two files, a job may take long to gather the next.
  const Duration gap = last_bytes_ == 0 ? 3s : IsShorterThanLast() ? 10s : 500ms;
  state_.holds_stop =
      state_.saves.is_saving && (is_writing || (has_writers && now - much_written_at_ < gap));
}

void SaveTracker::Finish(Instant now) {
  const Bytes bytes = TotalSize();
  if (bytes > 0 && bytes >= last_bytes_ / 10 &&
      std::ranges::any_of(files_, [&](const auto& one) { return !IsMinor(one.second.size); })) {
    const File& largest = std::ranges::max_element(files_, {}, [](const auto& one) {
                            return one.second.size;
                          })->second;
    const std::string folder = largest.path.substr(0, largest.path.rfind('/'));
    const auto beside = std::ranges::count_if(
        files_, [&](const auto& one) { return one.second.path.starts_with(folder + "/"); });
    ++state_.saves.count;
    state_.saves.name = beside > 1 ? folder : largest.path;
    state_.saves.bytes = last_bytes_ = bytes;
    state_.saves.known_after = now - much_written_at_;
    last_paths_.clear();
    for (const auto& [inode, file] : files_) last_paths_.insert(file.path);
  }
  files_.clear();
}

void SaveTracker::EndAttempt(bool succeeded, Instant now) {
  Saves& saves = state_.saves;
  const bool matters =
      std::ranges::any_of(files_, [&](const auto& one) { return Matters(one.second); });
  if (!succeeded && matters) {
    const bool was_writing =
        std::ranges::any_of(files_, [](const auto& one) { return one.second.fd.has_value(); });
    // After a long quiet, it was a save of another kind, such as the weights alone.
    saves.is_short =
        !was_writing && TotalSize() < last_bytes_ / 10 * 9 && now - much_written_at_ < 1min;
    for (const auto& [inode, file] : files_) {
      if (!file.fd && !saves.is_short) continue;
      saves.torn.push_back(file.path);
      saves.has_overwritten |= last_paths_.contains(file.path);
    }
    std::ranges::sort(saves.torn);
    saves.torn.resize(std::min<size_t>(saves.torn.size(), 8));
  }
  if (saves.torn.empty() && !files_.empty()) Finish(now);
  files_.clear();
  saves.is_saving = state_.holds_stop = false;
}

}  // namespace rankrun
