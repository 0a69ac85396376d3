#include "base/console.h"

#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/fd.h"
#include "base/text.h"
#include "base/thread.h"

namespace rankrun {
namespace {

constexpr size_t kOutputBacklog = 2 * kMiB;
constexpr size_t kMessageBacklog = kOutputBacklog + 2 * kMiB;

// Paths and other nodes' words are in messages too.
std::string AsMessage(std::string_view message) {
  std::string text = "rankrun: ";
  for (const std::string_view line : Split(message, '\n')) text += Printable(line) + "\n";
  return text;
}

bool SameFile(int a, int b) {
  struct stat first {};
  struct stat second {};
  return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

// A pipe takes PIPE_BUF bytes whole, so ranks that write to it directly cannot cut into a line.
size_t LargestWrite(int fd) {
  struct stat info {};
  return fstat(fd, &info) == 0 && S_ISREG(info.st_mode) ? 256 * kKiB : PIPE_BUF;
}

std::string_view LeadingLines(std::string_view text, size_t most) {
  if (text.size() <= most) return text;
  const size_t last_break = text.rfind('\n', most - 1);
  return text.substr(0, last_break == std::string_view::npos ? most : last_break + 1);
}

}  // namespace

std::optional<TerminalSize> MeasureTerminal(Stream stream) {
  winsize size{};
  if (ioctl(stream == Stream::kStdout ? STDOUT_FILENO : STDERR_FILENO, TIOCGWINSZ, &size) != 0 ||
      size.ws_col == 0)
    return std::nullopt;
  return TerminalSize{size.ws_col, size.ws_row};
}

void PrintMessageNow(std::string_view message) {
  (void)WriteAll(STDERR_FILENO, AsMessage(message));
}

// One descriptor and its queue. The thread shares ownership, as it may be stuck in write().
class Console::Outlet : public std::enable_shared_from_this<Outlet> {
 public:
  explicit Outlet(int fd) : fd_(fd) {}

  void AddMessage(std::string_view text) {
    const std::lock_guard lock(mutex_);
    if (queue_.size() < kMessageBacklog) Add(this, "", text, false);
  }

  void AddOutput(const void* source, std::string_view prefix, std::string_view text,
                 bool continues_line) {
    std::unique_lock lock(mutex_);
    while (queue_.size() >= kOutputBacklog) {
      if (Clock::now() >= GiveUpAt()) {
        dropped_ += static_cast<Bytes>(text.size());
        if (open_line_ == source) open_line_ = &dropped_;
        return;
      }
      changed_.wait_until(lock, GiveUpAt());
    }
    Add(source, prefix, text, continues_line);
  }

  void Hurry(Duration grace) {
    const std::lock_guard lock(mutex_);
    deadline_ = std::min(deadline_, Clock::now() + grace);
    changed_.notify_all();
  }

  bool Drained() {
    const std::lock_guard lock(mutex_);
    return (queue_.empty() && in_flight_ == 0) || Clock::now() >= GiveUpAt();
  }

  Bytes undelivered() {
    const std::lock_guard lock(mutex_);
    return dropped_ + static_cast<Bytes>(queue_.size() + in_flight_);
  }

  void Close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  // Even in a hurry, what was queued just now gets a moment: it is the closing message.
  Instant GiveUpAt() const {
    return std::min(progressed_at_ + kPatience, std::max(deadline_, queued_at_ + 250ms));
  }

  void Add(const void* source, std::string_view prefix, std::string_view text,
           bool continues_line) {
    if (text.empty()) return;
    if (queue_.empty() && in_flight_ == 0) progressed_at_ = queued_at_ = Clock::now();
    if (open_line_ != source || !continues_line) {
      if (continues_line && text.starts_with('\n')) {  // that line has been ended for it
        text.remove_prefix(1);
        continues_line = false;
        if (text.empty()) return;
      }
      // Progress bars of several ranks take turns on one line.
      const bool redraws = text.starts_with('\r');
      if (open_line_ != nullptr && !(redraws && open_line_is_bar_)) queue_ += '\n';
      if (std::exchange(last_source_, source) != source) {
        rows_above_ = 0;
        // Nested bars lie below the cursor, and their owner draws them again.
        if (has_nested_bars_) queue_ += "\x1b[J";
      }
      // A text that begins with an escape has its own prefix, or draws nothing.
      if (continues_line && !redraws && !text.starts_with("\x1b[K")) queue_ += prefix;
    }
    if (is_terminal_) {
      AddWithinOwnRows(text);
    } else {
      queue_ += text;
    }
    const std::string_view last_line = text.substr(text.rfind('\n') + 1);
    open_line_ = last_line.empty() ? nullptr : source;
    open_line_is_bar_ = last_line.find('\r') != std::string_view::npos;
    Wake();
  }

  // Nested progress bars move the cursor up, which must not take it to another writer's line.
  void AddWithinOwnRows(std::string_view text) {
    constexpr std::string_view kUp = "\x1b[A";
    while (!text.empty()) {
      const std::string_view part = text.substr(0, text.find(kUp));
      queue_ += part;
      rows_above_ += std::ranges::count(part, '\n');
      text.remove_prefix(part.size());
      if (text.empty()) return;
      text.remove_prefix(kUp.size());
      if (rows_above_ == 0) continue;
      queue_ += kUp;
      --rows_above_;
      has_nested_bars_ = true;
    }
  }

  void Wake() {
    changed_.notify_all();
    if (started_) return;
    started_ =
        static_cast<bool>(StartThread([self = shared_from_this()] { self->WriteUntilClosed(); }));
    // Out of pids, which the user must still get to hear.
    if (!started_) (void)WriteAll(fd_, std::exchange(queue_, {}));
  }

  void WriteUntilClosed() {
    const size_t largest_write = LargestWrite(fd_);
    std::string batch;
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return closed_ || !queue_.empty(); });
      if (queue_.empty()) return;
      batch.clear();
      batch.swap(queue_);
      in_flight_ = batch.size();
      changed_.notify_all();
      for (std::string_view rest = batch; !rest.empty();) {
        const std::string_view part = LeadingLines(rest, largest_write);
        lock.unlock();
        const bool written = static_cast<bool>(WriteAll(fd_, part));
        lock.lock();
        rest.remove_prefix(written ? part.size() : rest.size());
        in_flight_ = rest.size();
        progressed_at_ = Clock::now();
      }
    }
  }

  const int fd_;
  const bool is_terminal_ = isatty(fd_) == 1;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string queue_;
  const void* open_line_ = nullptr;  // the source whose line is unfinished
  bool open_line_is_bar_ = false;
  const void* last_source_ = nullptr;
  int64_t rows_above_ = 0;  // of the cursor, that it has written since another did
  bool has_nested_bars_ = false;
  bool started_ = false;
  size_t in_flight_ = 0;  // taken from the queue and not yet written
  bool closed_ = false;
  Instant progressed_at_;
  Instant queued_at_;
  Instant deadline_ = Instant::max();
  Bytes dropped_ = 0;
};

Console::Console() {
  outlets_.out = std::make_shared<Outlet>(STDOUT_FILENO);
  // One queue for one destination keeps the two streams in order and their lines whole.
  outlets_.err = SameFile(STDOUT_FILENO, STDERR_FILENO) ? outlets_.out
                                                        : std::make_shared<Outlet>(STDERR_FILENO);
}

Console::~Console() {
  for (const Stream stream : kStreams) outlets_[stream]->Close();
}

void Console::PrintMessage(std::string_view message) {
  outlets_.err->AddMessage(AsMessage(message));
}

void Console::Show(Stream stream, const void* source, std::string_view prefix,
                   std::string_view text, bool continues_line) {
  outlets_[stream]->AddOutput(source, prefix, text, continues_line);
}

void Console::Hurry(Duration grace) {
  for (const Stream stream : kStreams) outlets_[stream]->Hurry(grace);
}

bool Console::Drained() { return outlets_.out->Drained() && outlets_.err->Drained(); }

Bytes Console::undelivered() {
  return outlets_.out->undelivered() +
         (outlets_.err == outlets_.out ? 0 : outlets_.err->undelivered());
}

}  // namespace rankrun
