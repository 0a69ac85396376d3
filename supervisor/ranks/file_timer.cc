#include "supervisor/ranks/file_timer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <csignal>

#include "base/json.h"
#include "base/text.h"

namespace rankrun {
namespace {

constexpr size_t kMostTimers = 16384;
constexpr double kFarthestSeconds = 10 * 366 * 86400.0;

}  // namespace

Result<std::unique_ptr<FileTimer>> FileTimer::Open(
    EventLoop& loop, const std::string& path, std::function<void(const ExpiredTimer&)> on_expiry) {
  const bool made = mkfifo(path.c_str(), 0600) == 0;
  if (!made && errno != EEXIST) return FailWithErrno("cannot make the timer file {}", path);
  if (struct stat info{}; stat(path.c_str(), &info) != 0 || !S_ISFIFO(info.st_mode)) {
    return Fail("{} exists and is not a FIFO; set TORCHELASTIC_TIMER_FILE to a new path", path);
  }
  // Open for writing too, so that a client that closes it is not the end of the file.
  RANKRUN_ASSIGN(Fd fifo, rankrun::Open(path, O_RDWR | O_NONBLOCK));
  return std::unique_ptr<FileTimer>(
      new FileTimer(loop, path, std::move(fifo), made, std::move(on_expiry)));
}

FileTimer::FileTimer(EventLoop& loop, std::string path, Fd fifo, bool made_fifo,
                     std::function<void(const ExpiredTimer&)> on_expiry)
    : path_(std::move(path)),
      fifo_(std::move(fifo)),
      made_fifo_(made_fifo),
      on_expiry_(std::move(on_expiry)),
      watch_(loop, fifo_.get(), [this] { FireAndRearm(); }),
      timer_(loop, [this] { FireAndRearm(); }) {}

FileTimer::~FileTimer() {
  if (made_fifo_) unlink(path_.c_str());
}

void FileTimer::ForgetTimers() {
  Read();
  pending_.clear();
}

void FileTimer::Postpone(Duration by) {
  for (auto& [key, pending] : pending_) pending.at += by;
}

void FileTimer::Read() {
  char chunk[64 * kKiB];
  const ssize_t got = read(fifo_.get(), chunk, sizeof chunk);
  if (got <= 0) return;
  const std::string text = std::exchange(partial_line_, {}).append(chunk, got);
  const std::vector<std::string_view> lines = Split(text, '\n');
  std::for_each(lines.begin(), lines.end() - 1, [&](std::string_view line) { Register(line); });
  partial_line_ = lines.back().substr(0, PIPE_BUF);  // clients write no more than this
}

void FileTimer::Register(std::string_view line) {
  const Json request = Json::Parse(line.substr(0, PIPE_BUF)).value_or({});
  const int64_t pid = request["pid"].integer().value_or(0);
  const int64_t signal = request["signal"].integer().value_or(0);
  const std::optional<double> expires = request["expiration_time"].number();
  if (pid <= 0 || pid > INT_MAX || !expires) return;
  const std::pair key(static_cast<pid_t>(pid), request["scope_id"].text().value_or(""));
  pending_.erase(key);
  if (*expires < 0 || signal <= 0 || signal > SIGRTMAX || pending_.size() >= kMostTimers) return;
  const double remaining = std::clamp(*expires - UnixTime(), 0.0, kFarthestSeconds);
  pending_[key] = {Clock::now() + FromSeconds(remaining), static_cast<int>(signal)};
}

void FileTimer::FireAndRearm() {
  Read();  // a release may be waiting
  const Instant now = Clock::now();
  Instant next = Instant::max();
  for (auto at = pending_.begin(); at != pending_.end();) {
    const auto& [key, pending] = *at;
    if (pending.at <= now) {
      on_expiry_({key.first, pending.signal, key.second});
      at = pending_.erase(at);
    } else {
      next = std::min(next, pending.at);
      ++at;
    }
  }
  next == Instant::max() ? timer_.Cancel() : timer_.SetAt(next);
}

}  // namespace rankrun
