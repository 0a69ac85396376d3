#include "supervisor/observe/save_gate.h"

#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>

#include "base/files.h"
#include "base/text.h"
#include "host/net/local_socket.h"
#include "host/process/process.h"
#include "in_rank/journal/save_format.h"

namespace rankrun {

namespace {

// At a time, so that a storm of them cannot keep the loop from its signals.
constexpr int kMostAccepted = 256;

bool IsRunning(pid_t pid, pid_t thread) {
  if (thread != pid) return Exists(fmt::format("/proc/{}/task/{}", pid, thread));
  const std::optional<Process> process = ReadProcess(pid);
  return process && !process->dead();
}

Bytes PositionOf(pid_t pid, int fd) {
  const std::string info = ReadFile(fmt::format("/proc/{}/fdinfo/{}", pid, fd)).value_or("");
  const std::vector<std::string_view> words = Words(info);
  return words.size() > 1 ? ToNumber<Bytes>(words[1]).value_or(0) : 0;
}

FileEvent FileEventOf(const SaveRecord& record, pid_t pid) {
  using enum FileEvent::Kind;
  const auto has = [&](SaveFlag flag) { return (record.flags & flag) != 0; };
  const int op = record.op != kSaveAsks ? record.op
                 : has(kSaveOpens)      ? kSaveOpened
                 : has(kSaveRemoves)    ? kSaveRemoved
                                        : kSaveAdded;
  return {op == kSaveOpened    ? kOpened
          : op == kSaveClosed  ? kClosed
          : op == kSaveAdded   ? kAdded
          : op == kSaveMoved   ? kMoved
          : op == kSaveRemoved ? kRemoved
          : op == kSaveStep    ? kStep
                               : kRead,
          std::string(record.path, strnlen(record.path, sizeof record.path)),
          std::clamp<Bytes>(record.size, -1, kGiB << 16),
          pid > 0 ? pid : record.pid,  // the kernel's is right across namespaces
          record.thread,
          record.owner,
          has(kSaveInBackground),
          has(kSaveReplaces),
          record.fd,
          record.inode,
          std::string(record.from, strnlen(record.from, sizeof record.from)),
          has(kSaveTruncates),
          record.steps,
          record.room};
}

}  // namespace

Status SaveGate::Listen(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 2);
  listener_ = Fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!listener_ ||
      bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener_.get(), SOMAXCONN) != 0)
    return FailWithErrno("cannot listen for saves");
  accepting_.emplace(loop_, listener_.get(), [this] { Poll(); });
  return kOk;
}

void SaveGate::Poll() {
  for (int count = 0; listener_ && count < kMostAccepted; ++count) {
    Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket && errno != EAGAIN) {
      accepting_->WantInput(false);
      accept_again_.SetAfter(100ms);
    }
    if (!socket) break;
    const ucred peer = PeerOfLocal(socket.get());
    if (peer.uid == geteuid()) calls_.push_back({.socket = std::move(socket), .pid = peer.pid});
  }
  calls_.remove_if([this](Call& call) { return !Serve(call); });
  for (Call& call : calls_) {
    if (!call.watcher)
      call.watcher = std::make_unique<FdWatcher>(loop_, call.socket.get(), [this] { Poll(); });
  }
}

bool SaveGate::Serve(Call& call) {
  SaveRecord record{};
  ssize_t got = 0;
  while ((got = recv(call.socket.get(), &record, sizeof record, 0)) == sizeof record) {
    const FileEvent event = FileEventOf(record, call.pid);
    call.question.reset();
    if (record.op != kSaveAsks && record.op != kSaveFailed) handlers_.note(event);
    if (record.op == kSaveAsks || record.op == kSaveRead)
      std::tie(call.question, call.asked_at) = std::pair(event, Clock::now());
  }
  if (got >= 0 || errno != EAGAIN) {
    // It has died in the call, which may have emptied the file by then.
    if (call.is_granted && call.question && call.question->kind == FileEvent::Kind::kOpened)
      handlers_.note(*call.question);
    return false;
  }
  if (!call.question || call.is_granted) return true;
  const GateAnswer answer = handlers_.ask(*call.question, Clock::now() - call.asked_at);
  if (answer == GateAnswer::kWait ||
      (answer == GateAnswer::kHold && std::exchange(call.is_held, true)))
    return true;
  const char code = answer == GateAnswer::kGoOn          ? kSaveGoOn
                    : answer == GateAnswer::kKeepOld     ? kSaveKeepOld
                    : answer == GateAnswer::kKeepBriefly ? kSaveKeepBriefly
                    : answer == GateAnswer::kHold        ? kSaveHold
                    : answer == GateAnswer::kRefuse      ? kSaveRefused
                                                         : kSaveEnoughReads;
  send(call.socket.get(), &code, 1, MSG_NOSIGNAL);
  call.is_granted = answer <= GateAnswer::kKeepOld && call.question->kind != FileEvent::Kind::kRead;
  return call.is_granted || answer == GateAnswer::kHold;
}

bool SaveGate::is_changing() const { return std::ranges::any_of(calls_, &Call::is_granted); }

Writers SaveGate::Poll(Writers watched) {
  for (auto& [writer, has_ended] : watched.have_ended)
    has_ended = !IsRunning(writer.first, writer.second);
  for (auto& [file, position] : watched.positions) position = PositionOf(file.first, file.second);
  Poll();  // after those, so that all is known of a writer that has ended
  watched.is_changing = is_changing();
  watched.has_questions =
      std::ranges::any_of(calls_, [](const Call& call) { return call.question.has_value(); });
  return watched;
}

}  // namespace rankrun
