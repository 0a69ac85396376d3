#include "supervisor/monitors/save_monitor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/files.h"
#include "base/text.h"
#include "in_rank/journal/save_format.h"

namespace rankrun {

namespace {

constexpr Duration kLookInterval = 40ms;

FileEvent FileEventOf(const SaveRecord& record) {
  using enum FileEvent::Kind;
  return {record.op == kSaveOpened        ? kOpened
          : record.op == kSaveClosed      ? kClosed
          : record.op == kSaveMoved       ? kMoved
          : record.op == kSaveMovedFolder ? kMovedFolder
                                          : kRead,
          record.pid,
          record.fd,
          record.inode,
          std::clamp<Bytes>(record.size, 0, kGiB << 16),
          std::string(record.path, strnlen(record.path, sizeof record.path))};
}

std::optional<Bytes> WrittenSoFar(pid_t pid, int fd) {
  const std::optional<Process> writer = ReadProcess(pid);
  if (!writer || writer->dead()) return std::nullopt;
  const std::string info =
      fd < 0 ? "" : ReadFile(fmt::format("/proc/{}/fdinfo/{}", pid, fd)).value_or("");
  const std::vector<std::string_view> words = Words(info);
  return words.size() > 1 ? ToNumber<Bytes>(words[1]).value_or(0) : 0;
}

}  // namespace

SaveMonitor::SaveMonitor(EventLoop& loop, std::string folder, const NodePolicy& policy,
                         AgentServer& agents, Handlers handlers)
    : loop_(loop),
      folder_(std::move(folder)),
      policy_(policy),
      agents_(agents),
      handlers_(std::move(handlers)) {
  agents.AddListener([this](const PythonProcess& process, const AgentMessage& message) {
    if (!is_watching_ || message.kind != "backward") return;
    Read();  // what it wrote before this step
    tracker_.NoteStep(process.number);
  });
}

Status SaveMonitor::Listen(const std::string& fifo_path) {
  if (folder_.empty()) return kOk;
  if (fifo_path.empty())
    return Fail("--checkpoint-dir needs a state folder; set RANKRUN_STATE_DIR");
  if (mkfifo(fifo_path.c_str(), 0600) != 0)
    return FailWithErrno("--checkpoint-dir cannot make {}", fifo_path);
  RANKRUN_ASSIGN(fifo_, Open(fifo_path, O_RDWR | O_NONBLOCK));
  fcntl(fifo_.get(), F_SETPIPE_SZ, static_cast<int>(kMiB));
  watcher_.emplace(loop_, fifo_.get(), [this] { Read(); });
  return kOk;
}

void SaveMonitor::BeginAttempt() {
  if (!fifo_) return;
  Read();
  tracker_.BeginAttempt();
  told_ = {};
  is_watching_ = !policy_.is_preflight();
}

void SaveMonitor::Read() {
  std::array<SaveRecord, 64> records{};
  for (int reads = 0; reads < 64; ++reads) {
    const ssize_t got = read(fifo_.get(), records.data(), sizeof records);
    if (got <= 0) return;
    if (!is_watching_) continue;
    for (size_t at = 0; at < got / sizeof(SaveRecord); ++at)
      tracker_.Add(FileEventOf(records.at(at)), Clock::now());
    if (!std::exchange(will_look_, true)) look_.SetAfter(0s);
  }
}

void SaveMonitor::Look() {
  will_look_ = false;
  if (!is_watching_) return;
  tracker_.NoteGone([this](int64_t process) { return !agents_.ContactOf(process); });
  tracker_.Look(WrittenSoFar, policy_.attempt()->is_stopping(), Clock::now());
  will_look_ = tracker_.has_files();
  if (will_look_) look_.SetAfter(kLookInterval);
  Tell();
}

void SaveMonitor::Tell() {
  const event::SavesChanged& state = tracker_.state();
  if (state.saves != told_.saves || state.holds_stop != told_.holds_stop)
    handlers_.event(told_ = state);
}

void SaveMonitor::EndAttempt() {
  if (!is_watching_) return;
  Read();
  is_watching_ = false;
  tracker_.EndAttempt(policy_.attempt()->succeeded(), Clock::now());
  Tell();
}

void SaveMonitor::FollowPlan() {
  const Saves& saves = policy_.plan().saves;
  if (saves.count < of_job_.count) return;  // the plan is being made anew
  const bool is_new = saves.count > of_job_.count;
  of_job_ = saves;
  if (!is_new) return;
  saved_at_ = Clock::now() - saves.known_after;
  handlers_.job_has_saved();
}

std::optional<SaveNews> SaveMonitor::News() const {
  if (folder_.empty()) return std::nullopt;
  SaveNews news{folder_, of_job_};
  if (saved_at_) news.age = Clock::now() - *saved_at_;
  // The coordinator may be gone.
  if (const Saves& own = told_.saves; !own.torn.empty() && news.saves.torn.empty())
    std::tie(news.saves.torn, news.saves.is_short, news.saves.has_overwritten) =
        std::tie(own.torn, own.is_short, own.has_overwritten);
  news.was_torn_read =
      std::ranges::any_of(news.saves.torn,
                          [this](const std::string& path) { return tracker_.HasRead(path); }) &&
      told_.saves.torn.empty();
  return news;
}

}  // namespace rankrun
