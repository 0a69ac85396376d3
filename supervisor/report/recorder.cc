#include "supervisor/report/recorder.h"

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
#include "base/thread.h"

namespace rankrun {
namespace {

constexpr Duration kRecordInterval = 400ms;
constexpr size_t kMostWaiting = 256;
constexpr size_t kMostEventBytes = 4 * kMiB;

}  // namespace

class Recorder::Writer : public std::enable_shared_from_this<Writer> {
 public:
  explicit Writer(const std::string& folder)
      : events_path_(folder + "/" + kEventsFile),
        memory_path_(folder + "/" + kMemoryFile),
        gap_path_(folder + "/" + kGapFile) {}

  std::atomic<bool> has_lost_lines = false;

  void Queue(std::function<void(Writer&)> task) {
    const std::lock_guard lock(mutex_);
    if (tasks_.size() >= kMostWaiting) return (void)(has_lost_lines = true);
    tasks_.push_back(std::move(task));
    changed_.notify_one();
  }

  bool IsIdle() {
    const std::lock_guard lock(mutex_);
    return tasks_.empty();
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
      task(*this);
      if (has_lost_lines && !has_gap_file_)
        has_gap_file_ = static_cast<bool>(Open(gap_path_, O_WRONLY | O_CREAT));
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
    if (WriteFileAtomically(events_path_, text)) event_bytes_ = text.size();
  }

  void AppendRow(MemoryRow row) {
    Append(memory_path_, ToJson(row).Compact() + "\n");
    const size_t most = std::clamp<size_t>(30000 / row.ranks.size(), 60, 600);
    rows_.push_back(std::move(row));
    if (rows_.size() < 2 * most) return;
    Thin(rows_, most);
    std::string text;
    for (const MemoryRow& kept : rows_) text += ToJson(kept).Compact() + "\n";
    (void)WriteFileAtomically(memory_path_, text);
  }

 private:
  // Opened anew each time, so that other machines see it on NFS, and a full disk may get room.
  void Append(const std::string& path, const std::string& line) {
    const Result<Fd> file = Open(path, O_WRONLY | O_CREAT | O_APPEND);
    const off_t size = file ? lseek(file->get(), 0, SEEK_END) : 0;
    if (file && WriteAll(file->get(), line)) return;
    has_lost_lines = true;
    // Half a line would spoil the next one too.
    if (file && size >= 0) std::ignore = ftruncate(file->get(), size);
  }

  std::string events_path_;
  std::string memory_path_;
  std::string gap_path_;
  bool has_gap_file_ = false;
  size_t event_bytes_ = 0;
  std::vector<MemoryRow> rows_;
  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  std::deque<std::function<void(Writer&)>> tasks_;
  bool closed_ = false;
};

Recorder::Recorder(const std::string& folder) {
  if (folder.empty()) return;
  auto writer = std::make_shared<Writer>(folder);
  if (StartThread([writer] { writer->Run(); })) writer_ = std::move(writer);
}

Recorder::~Recorder() {
  if (writer_) writer_->Close();
}

void Recorder::AddEvent(Json event) {
  if (!writer_) return;
  event.Set("time", UnixTime());
  writer_->Queue([line = event.Compact() + "\n"](Writer& writer) { writer.AppendEvent(line); });
}

void Recorder::AddRow(const std::function<MemoryRow()>& make_row) {
  if (!writer_ || Clock::now() - sampled_at_ < kRecordInterval) return;
  sampled_at_ = Clock::now();
  writer_->Queue([row = make_row()](Writer& writer) { writer.AppendRow(row); });
}

void Recorder::AddFile(const std::string& path, std::string text) {
  if (writer_)
    writer_->Queue([path, text = std::move(text)](Writer& /*writer*/) {
      (void)WriteFileAtomically(path, text);
    });
}

bool Recorder::flushed() const { return !writer_ || writer_->IsIdle(); }

bool Recorder::has_lost_lines() const { return writer_ && writer_->has_lost_lines; }

}  // namespace rankrun
