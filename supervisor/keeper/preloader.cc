#include "supervisor/keeper/preloader.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "base/text.h"
#include "host/installation.h"
#include "host/process/spawn.h"
#include "signals/reaper.h"
#include "signals/tree.h"

namespace rankrun {
namespace {

// The loop waits for a fork, which takes milliseconds.
constexpr int kForkPatienceMs = 2000;

}  // namespace

void Preloader::Start(const RankCommand& command, std::optional<ProcessTag> tag,
                      std::function<void(const Status&)> then) {
  command_ = command;
  tag_ = tag;
  has_learnt_ = false;
  if (const Status spawned = Spawn(); !spawned) {
    GoCold(spawned.error().message);
    return then(kOk);
  }
  has_imports_ = spec_.preload != std::vector<std::string>{"auto"};
  AwaitImports([this, then = std::move(then)](const std::string& verdict, const std::string& why) {
    if (verdict == "missing")
      return then(Fail("--preload: {}; check its name, and which Python is used", why));
    if (verdict == "ready")
      ClearProcessTag(id_.pid);  // or keepers, which kill all that has it, would inherit it
    then(kOk);
  });
}

void Preloader::AwaitImports(std::function<void(const std::string&, const std::string&)> then) {
  ready_.emplace(loop_, channel_->fd(), [this, then = std::move(then)] {
    const std::string answer = ReadAnswer();
    const std::string verdict = answer.substr(0, answer.find(' '));
    const std::string note = Printable(Trim(std::string_view(answer).substr(verdict.size())));
    ready_.reset();
    if (verdict != "ready" && verdict != "missing" && verdict != "unchanged" &&
        verdict != "outdated")
      GoCold(answer.empty() ? "its Python died while importing" : note);
    then(verdict, note);
  });
}

Status Preloader::Spawn() {
  const std::optional<std::string> script = FindSupportFile("warm_start.py");
  if (!script) return Fail("lib/rankrun is missing beside rankrun");
  RANKRUN_ASSIGN(own_program_, Open("/proc/self/exe", O_PATH));
  RANKRUN_ASSIGN(auto sockets, MakeSocketPair(SOCK_SEQPACKET));
  Environment environment = command_.environment;
  environment["RANKRUN_PRELOADER"] = fmt::format("{} {} {} {}", sockets.second.get(), SYS_clone,
                                                 spec_.python_words, Join(spec_.preload, ","));
  SpawnRequest request{.program = command_.program,
                       .argv = command_.argv,
                       .environment = ToEntries(environment),
                       .passed_fds = fds_for_ranks_,
                       .dies_with_parent = true,
                       .prepare = [tag = tag_] {
                         BecomeSubreaper();
                         if (tag) BorrowProcessTag(*tag);
                       }};
  request.passed_fds.push_back(sockets.second.get());
  if (spec_.python_words == 0) {
    request.argv[0] = std::exchange(request.program, spec_.script_python);
    request.argv.insert(request.argv.begin(), spec_.script_python);
  }
  request.argv.insert(request.argv.begin() + std::max(spec_.python_words, 1), *script);
  RANKRUN_ASSIGN(id_, rankrun::Spawn(request));
  channel_.emplace(std::move(sockets.first));
  return kOk;
}

void Preloader::Learn(const std::string& path) {
  const Result<Fd> file = Open(path, O_RDONLY);
  if (!channel_ || !file || ready_ || !channel_->Send(KeeperMessage::kStart, {}, {file->get()}))
    return;
  AwaitImports([this, path](const std::string& verdict, const std::string& note) {
    if (verdict == "outdated") {
      Stop();
      return Start(RankCommand(command_), tag_,
                   [this, path](const Status& /*warm*/) { Learn(path); });
    }
    has_imports_ |= has_learnt_ |= verdict == "ready";
    if (channel_ && !note.empty()) console_.PrintMessage("--preload auto: " + note);
  });
}

void Preloader::BeginAttempt() {
  has_forked_learnt_ranks_ = is_warm() && has_learnt_;
  if (ready_)
    console_.PrintMessage(
        "--preload auto: the imports are not ready yet, so this attempt starts cold");
}

std::string Preloader::ReadAnswer() {
  char text[4 * kKiB];
  pollfd answer{.fd = channel_->fd(), .events = POLLIN};
  poll(&answer, 1, kForkPatienceMs);
  return {text, static_cast<size_t>(
                    std::max<ssize_t>(recv(channel_->fd(), text, sizeof text, MSG_DONTWAIT), 0))};
}

std::optional<ProcessId> Preloader::ForkKeeper(int socket_fd) {
  const bool asked =
      static_cast<bool>(channel_->Send(KeeperMessage::kStart, {}, {socket_fd, own_program_.get()}));
  const pid_t keeper = asked ? ToNumber<pid_t>(ReadAnswer()).value_or(0) : 0;
  if (keeper > 0) return ProcessId::OfChild(keeper);
  GoCold("its Python has died, or cannot fork");
  return std::nullopt;
}

void Preloader::GoCold(const std::string& why) {
  console_.PrintMessage(fmt::format("--preload: {}, so ranks start cold", why));
  Stop();
}

void Preloader::Stop() {
  const std::optional<Process> python = id_.pid != 0 ? ReadProcess(id_.pid) : std::nullopt;
  if (python && python->id == id_) {
    KillTree([&] { return std::vector{*python}; });
    AwaitChild(id_, Clock::now() + 2s);
  }
  id_ = {};
  // Only now: it would exit at the sight, and its children would be out of reach.
  ready_.reset();
  channel_.reset();
}

}  // namespace rankrun
