#include "launcher/slurm/wrapper.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <list>

#include "base/console.h"
#include "base/exit_codes.h"
#include "base/files.h"
#include "base/random.h"
#include "base/sha256.h"
#include "base/text.h"
#include "host/installation.h"
#include "host/net/acceptor.h"
#include "host/net/net.h"
#include "host/process/spawn.h"
#include "launcher/slurm/srun_line.h"
#include "launcher/slurm/wrapper_link.h"
#include "signals/reaper.h"
#include "signals/router.h"

namespace rankrun {
namespace {

constexpr const char* kHelp = R"(Usage: rankrun slurm [SRUN FLAGS] -- [FLAGS] SCRIPT [ARGS]

Runs rankrun on each node through srun: in a batch script, in salloc, or from a login node. It
exits with the status of the job's root cause, and turns SIGTERM or Ctrl-C into a graceful stop.
In a batch script, start it with exec, so that #SBATCH --signal=B:USR1@N reaches it.

  --dry-run           Print the srun command, and run nothing
  --requeue           Requeue the batch job when its ranks have saved after a warning signal, or
                      under --unattended without a bad node
  --max-requeues N    At most this many times (default 10)

See rankrun --help for FLAGS. Example: rankrun slurm -N2 --gres=gpu:8 -- --unattended train.py
)";

constexpr size_t kLongestReport = 256;
const std::set<int> kStopSignals = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};

class Wrapper {
 public:
  Result<int> Run(const SrunLine& line, Environment environment) {
    const Result<std::string> program = FindProgram("srun", environment);
    if (!program) return Error{"cannot run srun: " + program.error().message, ENOENT};
    RANKRUN_ASSIGN(SignalInbox inbox, SignalRouter::OpenInbox(kStopSignals));
    const SignalRouter signals(loop_, std::move(inbox), kStopSignals, Handlers());
    for (const std::string& name : line.unset) environment.erase(name);
    Result<Listeners> listeners = ListenFor("::", 0);
    if (listeners) environment[kWrapperVariable] = fmt::format("{}:{}", listeners->port, secret_);
    // In a session of its own, since the terminal's Ctrl-C must not reach it.
    RANKRUN_ASSIGN(srun_, Spawn({.program = *program,
                                 .argv = line.argv,
                                 .environment = ToEntries(environment),
                                 .dies_with_parent = true}));
    RaiseOpenFileLimit();
    const Acceptor acceptor(
        loop_, listeners ? std::move(listeners->sockets) : std::vector<Fd>(),
        [this](Fd connection, char /*first_byte*/) { Admit(std::move(connection)); });
    loop_.Run();
    // An elastic job can succeed without the nodes that it lost.
    return line.is_elastic && std::ranges::count(reports_, std::pair(0, true)) > 0 ? 0 : ExitCode();
  }

 private:
  struct Launcher {
    Fd link;
    std::optional<FdWatcher> watch;
    std::string received;
    bool trusted = false;
  };

  SignalRouter::Handlers Handlers() {
    SignalRouter::Handlers handlers;
    handlers.stop = [this](int signal) { Stop(signal); };
    handlers.notify = [this](int signal) {
      // Until the step runs, srun would die of it, and no rank is there to hear it.
      if (!Broadcast(signal) && Clock::now() - began_ > 10s) SignalProcess(srun_, signal);
    };
    handlers.pause = [] {};
    handlers.resume = [](Duration /*paused*/) {};
    handlers.reap = [this] {
      ReapChildren([this](pid_t pid, ExitStatus status) {
        if (pid != srun_.pid) return;
        srun_status_ = status.shell_code();
        last_words_.SetAfter(Broadcast(0) ? 1s : 0s);
      });
    };
    return handlers;
  }

  void Stop(int signal) {
    if (srun_status_) return;
    if (signal == SIGINT && ++interrupts_ > 2) {
      SignalProcess(srun_, SIGTERM);
    } else if (!Broadcast(signal) && !stop_signal_ && reports_.empty()) {
      SignalProcess(srun_, SIGINT);  // it gives up a pending step, or passes this on
    }
    if (!stop_signal_) stop_signal_ = signal;
  }

  // Returns whether any launcher is there. Signal 0 only asks.
  bool Broadcast(int signal) {
    bool any = false;
    for (const Launcher& launcher : launchers_) {
      if (launcher.trusted && signal != 0) SendSignal(launcher, signal);
      any |= launcher.trusted;
    }
    return any;
  }

  static void SendSignal(const Launcher& launcher, int signal) {
    const auto byte = static_cast<char>(signal);
    send(launcher.link.get(), &byte, 1, MSG_NOSIGNAL);
  }

  void Admit(Fd connection) {
    const auto launcher = launchers_.emplace(launchers_.end());
    launcher->link = std::move(connection);
    launcher->watch.emplace(loop_, launcher->link.get(), [this, launcher] { Listen(launcher); });
    Listen(launcher);
  }

  void Listen(std::list<Launcher>::iterator launcher) {
    char chunk[kLongestReport];
    const ssize_t got = recv(launcher->link.get(), chunk, sizeof chunk, 0);
    if (got < 0 && errno == EAGAIN) return;
    launcher->received.append(chunk, std::max<ssize_t>(got, 0));
    const std::vector<std::string_view> lines = Split(launcher->received, '\n');
    // The secret is sent at one go, so a stranger is never waited for.
    const bool trusted = SameSecret(lines[0], secret_);
    if (trusted && !std::exchange(launcher->trusted, true) && stop_signal_)
      SendSignal(*launcher, *stop_signal_);
    if (trusted && got > 0 && lines.size() < 3 && launcher->received.size() < kLongestReport)
      return;
    if (const auto words = Words(trusted && lines.size() > 2 ? lines[1] : ""); words.size() == 2) {
      reports_.emplace_back(ToNumber<int>(words[0]).value_or(0), words[1] == "1");
    }
    launchers_.erase(launcher);
    if (srun_status_ && !Broadcast(0)) loop_.Stop();
  }

  int ExitCode() const {
    for (const bool wants_cause : {true, false}) {
      for (const auto& [status, is_cause] : reports_) {
        if (status != 0 && is_cause == wants_cause) return status;
      }
    }
    return stop_signal_ && reports_.empty() ? ExitCodeForSignal(*stop_signal_)
                                            : srun_status_.value_or(0);
  }

  EventLoop loop_;
  Timer last_words_{loop_, [this] { loop_.Stop(); }};
  std::string secret_ = RandomName(32);
  Instant began_ = Clock::now();
  ProcessId srun_;
  std::optional<int> srun_status_;
  std::list<Launcher> launchers_;
  std::vector<std::pair<int, bool>> reports_;  // in the order in which they came
  std::optional<int> stop_signal_;
  int interrupts_ = 0;
};

}  // namespace

int RunSlurmWrapper(const std::vector<std::string>& arguments) {
  const Environment environment = CurrentEnvironment();
  const Result<SrunLine> line = MakeSrunLine(arguments, environment, PathAsInvoked());
  if (!line) {
    PrintMessageNow(line.error().message);
    return kExitUsage;
  }
  if (line->help || line->dry_run) {
    return WriteAll(STDOUT_FILENO, line->help ? kHelp : FormatForShell(*line))
               ? 0
               : kExitLauncherFailed;
  }
  const Result<int> exit_code = Wrapper().Run(*line, environment);
  if (!exit_code) PrintMessageNow(exit_code.error().message);
  return exit_code                            ? *exit_code
         : exit_code.error().number == ENOENT ? kExitNotFound
                                              : kExitLauncherFailed;
}

}  // namespace rankrun
