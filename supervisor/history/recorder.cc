#include "supervisor/history/recorder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <tuple>

#include "base/fd.h"
#include "base/files.h"
#include "base/text.h"
#include "base/thread.h"
#include "supervisor/history/history_folder.h"

namespace rankrun {
namespace {

constexpr Duration kRecordInterval = 400ms;
constexpr Duration kPatienceWithDisk = 2s;
// For a home that has never answered, and for pruning, which the next run goes on with.
constexpr Duration kShortPatience = 300ms;
constexpr size_t kMostWaiting = 256;
constexpr size_t kMostEventBytes = 4 * kMiB;

}  // namespace

class Recorder::Writer : public std::enable_shared_from_this<Writer> {
 public:
  Writer(const std::string& folder, mode_t mode)
      : mode_(mode),
        events_path_(folder + "/" + kEventsFile),
        memory_path_(folder + "/" + kMemoryFile),
        gap_path_(folder + "/" + kGapFile) {}

  std::atomic<bool> has_lost_lines = false;
  std::atomic<bool> has_answered = false;  // its disk
  Instant row_due_at;                      // the loop's

  bool Queue(std::function<void(Writer&)> task) {
    const std::lock_guard lock(mutex_);
    if (tasks_.size() >= kMostWaiting) {
      has_lost_lines = true;
      return false;
    }
    tasks_.push_back(std::move(task));
    changed_.notify_one();
    return true;
  }

  bool IsIdle() {
    const std::lock_guard lock(mutex_);
    return tasks_.empty();
  }

  // Until a task that fails, after which it writes nothing.
  void Require(std::function<bool()> task) {
    Queue([task = std::move(task)](Writer& writer) { writer.is_unusable_ = !task(); });
  }

  void Close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  void Run() {
    for (std::unique_lock lock(mutex_);; tasks_.pop_front()) {
      changed_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      const std::function<void(Writer&)> task = std::move(tasks_.front());
      lock.unlock();
      if (!is_unusable_) task(*this);
      has_answered = true;
      if (has_lost_lines && !has_gap_file_ && !is_unusable_)
        has_gap_file_ = static_cast<bool>(Open(gap_path_, O_WRONLY | O_CREAT, mode_));
      lock.lock();
    }
  }

  // Past the limit, the first line, which names the run, and the later half are kept.
  void AppendEvent(const std::string& line) {
    Append(events_path_, line);
    if ((event_bytes_ += line.size()) <= kMostEventBytes) return;
    std::string text = ReadFile(events_path_, 2 * kMostEventBytes).value_or("");
    const size_t first_end = text.find('\n');
    if (first_end >= text.size() / 2) return;
    const Json mark = Json::Object{{"event", "trimmed"}, {"time", UnixTime()}};
    text.erase(first_end, text.find('\n', text.size() / 2) - first_end);
    text += mark.Compact() + "\n";
    if (WriteFileAtomically(events_path_, text, mode_)) event_bytes_ = text.size();
  }

  void AppendRow(const MemoryRow& row) {
    Append(memory_path_, ToJson(row).Compact() + "\n");
    const size_t most = std::clamp<size_t>(30000 / row.ranks.size(), 60, 600);
    if (++row_count_ < 2 * most) return;
    Result<std::string> file = ReadFile(memory_path_, 64 * kMiB);
    if (!file) return;
    std::vector<MemoryRow> rows;
    for (const std::string_view line : Split(*file, '\n')) {
      if (auto read = MemoryRowFromJson(Json::Parse(line).value_or({})))
        rows.push_back(std::move(*read));
    }
    Thin(rows, most);
    row_count_ = rows.size();
    std::string text;
    for (const MemoryRow& kept : rows) text += ToJson(kept).Compact() + "\n";
    (void)WriteFileAtomically(memory_path_, text, mode_);
  }

 private:
  // Opened anew each time, so that other machines see it on NFS, and a full disk may get room.
  void Append(const std::string& path, const std::string& line) {
    const Result<Fd> file = Open(path, O_WRONLY | O_CREAT | O_APPEND, mode_);
    const off_t size = file ? lseek(file->get(), 0, SEEK_END) : 0;
    if (file && WriteAll(file->get(), line)) return;
    has_lost_lines = true;
    // Half a line would spoil the next one too.
    if (file && size >= 0) std::ignore = ftruncate(file->get(), size);
  }

  mode_t mode_;
  std::string events_path_;
  std::string memory_path_;
  std::string gap_path_;
  bool has_gap_file_ = false;
  bool is_unusable_ = false;
  size_t event_bytes_ = 0;
  size_t row_count_ = 0;
  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::deque<std::function<void(Writer&)>> tasks_;
  bool closed_ = false;
};

Recorder::Recorder(const std::string& log_folder, const std::string& past_run_folder,
                   const Environment& environment)
    : logs_(Start(log_folder, 0666)),
      past_run_(Start(past_run_folder, 0600)),
      past_run_folder_(past_run_folder) {
  if (!past_run_) return;
  past_run_->Require([past_run_folder, environment] {
    return MakeHistoryFolder(ParentOf(past_run_folder), environment) &&
           MakeFolders(past_run_folder, 0700);
  });
}

std::shared_ptr<Recorder::Writer> Recorder::Start(const std::string& folder, mode_t mode) {
  if (folder.empty()) return nullptr;
  const auto writer = std::make_shared<Writer>(folder, mode);
  return StartThread([writer] { writer->Run(); }) ? writers_.emplace_back(writer) : nullptr;
}

Recorder::~Recorder() {
  for (const auto& writer : writers_) writer->Close();
}

void Recorder::AddEvent(Json event) {
  if (!is_on()) return;
  event.Set("time", UnixTime());
  for (const auto& one : writers_)
    one->Queue([line = event.Compact() + "\n"](Writer& writer) { writer.AppendEvent(line); });
}

void Recorder::AddRow(const std::function<MemoryRow()>& make_row) {
  const Instant now = Clock::now();
  for (const auto& one : writers_) {
    if (now < one->row_due_at) continue;
    // A home may be on a server that many nodes share.
    one->row_due_at =
        now + (one == logs_ ? kRecordInterval
                            : std::clamp<Duration>((now - began_) / 100, kRecordInterval, 10s));
    one->Queue([row = make_row()](Writer& writer) { writer.AppendRow(row); });
  }
}

void Recorder::AddFile(const std::string& path, std::string text) {
  if (logs_)
    logs_->Queue([path, text = std::move(text)](Writer& /*writer*/) {
      (void)WriteFileAtomically(path, text);
    });
}

void Recorder::AddEnding(const Json& ending) {
  if (!past_run_) return;
  past_run_->Queue(
      [path = past_run_folder_ + "/" + kEndingFile, text = ending.Compact()](Writer& /*writer*/) {
        if (const Result<Fd> file = Open(path, O_WRONLY | O_CREAT | O_EXCL, 0600))
          (void)WriteAll(file->get(), text);
      });
}

bool Recorder::InPastRun(std::function<void(const std::string&)> work) {
  return past_run_ && past_run_->Queue([folder = past_run_folder_, work = std::move(work)](
                                           Writer& /*writer*/) { work(folder); });
}

// On a thread of its own, so that this run's ending never waits behind it.
void Recorder::PrunePastRuns() {
  if (!past_run_) return;
  past_run_->Queue(
      [folder = ParentOf(past_run_folder_), is_pruning = is_pruning_](Writer& /*writer*/) {
        *is_pruning = true;
        const auto prune = [folder, is_pruning] {
          PruneHistory(folder);
          *is_pruning = false;
        };
        if (!StartThread(prune)) *is_pruning = false;
      });
}

bool Recorder::IsFlushed(Duration waited) const {
  const auto is_done = [&](const std::shared_ptr<Writer>& writer) {
    const bool seems_dead = writer == past_run_ && !writer->has_answered;
    return writer->IsIdle() || waited > (seems_dead ? kShortPatience : kPatienceWithDisk);
  };
  return std::ranges::all_of(writers_, is_done) && (!*is_pruning_ || waited > kShortPatience);
}

bool Recorder::has_lost_lines() const { return logs_ && logs_->has_lost_lines; }

}  // namespace rankrun
