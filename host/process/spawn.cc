#include "host/process/spawn.h"

// Boost.Process only starts processes here. Its waiting and killing know nothing of trees, and
// with pidfds it throws on Linux before 5.3.
#define BOOST_PROCESS_V2_DISABLE_PIDFD_OPEN
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/process/v2/process.hpp>
#include <csignal>
#include <thread>

#include "base/files.h"
#include "base/text.h"

namespace rankrun {
namespace {

namespace bp = boost::process::v2;

constexpr long kCloseRange = 436;
constexpr unsigned kCloseRangeCloexec = 1U << 2;

std::vector<const char*> NullTerminated(const std::vector<std::string>& words) {
  std::vector<const char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(word.c_str());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<int> OpenFdsAboveStderr() {
  std::vector<int> fds;
  for (const std::string& name : ListFolder("/proc/self/fd")) {
    const int fd = ToNumber<int>(name).value_or(0);
    if (fd > STDERR_FILENO && fcntl(fd, F_GETFD) >= 0) fds.push_back(fd);
  }
  return fds;
}

// Exec resets handlers by itself. Found once, so that a keeper has it from the launcher.
uint64_t IgnoredSignals() {
  static const uint64_t kIgnored = [] {
    uint64_t ignored = 0;
    for (int number = 1; number < NSIG; ++number) {
      struct sigaction action {};
      if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN)
        ignored |= uint64_t{1} << (number - 1);
    }
    return ignored;
  }();
  return kIgnored;
}

void ResetSignals(bool unblock) {
  for (int number = 1; number < NSIG; ++number) {
    if (number != SIGHUP && (IgnoredSignals() >> (number - 1) & 1) != 0)
      std::signal(number, SIG_DFL);
  }
  sigset_t mask;
  unblock ? sigemptyset(&mask) : sigfillset(&mask);
  sigprocmask(SIG_SETMASK, &mask, nullptr);
}

// Boost 1.81 leaves some descriptors open, so all are marked close-on-exec here.
void CloseOnExecExcept(const std::vector<int>& passed) {
  if (syscall(kCloseRange, STDERR_FILENO + 1, ~0U, kCloseRangeCloexec) != 0) {  // Linux < 5.11
    for (const int fd : OpenFdsAboveStderr()) fcntl(fd, F_SETFD, FD_CLOEXEC);
  }
  for (const int fd : passed) fcntl(fd, F_SETFD, 0);
}

void CloseAllExcept(std::vector<int> kept) {
  std::ranges::sort(kept);
  unsigned first = STDERR_FILENO + 1;
  for (const int fd : kept) {
    if (first < static_cast<unsigned>(fd)) syscall(kCloseRange, first, fd - 1, 0);
    first = fd + 1;
  }
  if (syscall(kCloseRange, first, ~0U, 0) == 0) return;
  for (const int fd : OpenFdsAboveStderr()) {  // Linux < 5.9
    if (!std::ranges::binary_search(kept, fd)) close(fd);
  }
}

// The hooks of a Boost.Process initialiser.
struct ChildSetup {
  template <typename Path>
  bp::error_code on_setup(bp::posix::default_launcher& launcher, const Path& /*program*/,
                          const char* const*& command_line) {
    command_line = argv.data();
    launcher.env = environment.data();
    launcher.fd_whitelist.insert(launcher.fd_whitelist.end(), request.passed_fds.begin(),
                                 request.passed_fds.end());
    return {};
  }

  template <typename Path>
  bp::error_code on_exec_setup(bp::posix::default_launcher& /*launcher*/, const Path& /*program*/,
                               const char* const*& /*command_line*/) {
    setsid();
    if (request.dies_with_parent) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) _exit(EXIT_FAILURE);  // it died before the call
    }
    for (int target = 0; target <= STDERR_FILENO; ++target) {
      const int source = request.streams.at(target);
      if (source != kInheritStream && dup2(source, target) < 0) {
        return {errno, boost::system::system_category()};
      }
    }
    CloseOnExecExcept(request.passed_fds);
    if (request.prepare) request.prepare();
    ResetSignals(request.unblocks_signals);
    return {};
  }

  // Boost would call exit(), and run the parent's destructors in the child.
  template <typename Path>
  void on_exec_error(bp::posix::default_launcher& /*launcher*/, const Path& /*program*/,
                     const char* const*& /*command_line*/, const bp::error_code& /*error*/) {
    _exit(EXIT_FAILURE);
  }

  const SpawnRequest& request;
  std::vector<const char*> argv = NullTerminated(request.argv);
  std::vector<const char*> environment = NullTerminated(request.environment);
  pid_t parent = getpid();
};

Status CheckExecutable(const std::string& path) {
  struct stat info {};
  if (stat(path.c_str(), &info) != 0) {
    const int number = errno == ENOTDIR ? ENOENT : errno;
    return Error{number == ENOENT ? "there is no such file" : std::strerror(number), number};
  }
  if (S_ISDIR(info.st_mode)) return Error{"it is a folder", EISDIR};
  if (access(path.c_str(), X_OK) != 0) {
    return Error{fmt::format("it is not executable; try chmod +x {}", Printable(ShellQuoted(path))),
                 EACCES};
  }
  return kOk;
}

}  // namespace

Result<ProcessId> Spawn(const SpawnRequest& request) {
  IgnoredSignals();
  bp::error_code error;
  bp::posix::default_launcher launcher;
  try {
    boost::asio::io_context context(1);
    ChildSetup setup{request};
    launcher(context.get_executor(), error, request.program, std::vector<std::string>(), setup)
        .detach();
  } catch (const boost::system::system_error& thrown) {  // out of descriptors
    // Boost's handle takes some after the fork. Without it the child runs all the same.
    if (!error && launcher.pid <= 0) error = thrown.code();
  }
  // Boost resets the handler of SIGCHLD, and that discards one that is pending.
  sigqueue(getpid(), SIGCHLD, {});
  if (error) return Error{std::strerror(error.value()), error.value()};
  return ProcessId::OfChild(launcher.pid);
}

SpawnRequest HelperRequest(const std::string& role, int socket_fd) {
  return {.program = "/proc/self/exe",
          .argv = {role, std::to_string(socket_fd)},
          .environment = ToEntries(CurrentEnvironment()),
          .passed_fds = {socket_fd},
          .unblocks_signals = false};
}

Result<ProcessId> ForkHelper(const char* role, std::vector<int> fds,
                             const std::function<int()>& run) {
  static const size_t kCommandLineSize =
      ReadFile("/proc/self/cmdline", 64 << 20).value_or("").size();
  IgnoredSignals();
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  const pid_t pid = fork();
  if (pid != 0) {
    Result<ProcessId> result =
        pid > 0 ? Result<ProcessId>(ProcessId::OfChild(pid)) : FailWithErrno("cannot fork");
    sigprocmask(SIG_SETMASK, &before, nullptr);
    return result;
  }
  setsid();
  // Under the launcher's name and command line, it would be killed along with it by pkill.
  prctl(PR_SET_NAME, role);
  std::memset(program_invocation_name, 0, kCommandLineSize);
  std::string_view(role).copy(program_invocation_name, std::max<size_t>(kCommandLineSize, 1) - 1);
  CloseAllExcept(std::move(fds));
  try {
    _exit(run());
  } catch (const std::exception&) {  // it must never return into the launcher's code
    _exit(EXIT_FAILURE);
  }
}

std::optional<int> AwaitChild(ProcessId child, Instant give_up_at) {
  int status = 0;
  for (const Instant began = Clock::now(); waitpid(child.pid, &status, WNOHANG) == 0;) {
    if (Clock::now() > give_up_at) return std::nullopt;
    std::this_thread::sleep_for(std::clamp<Duration>((Clock::now() - began) / 16, 50us, 10ms));
  }
  return status;
}

std::string SearchPath(const Environment& environment) {
  return Lookup(environment, "PATH").value_or("/usr/local/bin:/usr/bin:/bin");
}

Result<std::string> FindProgram(const std::string& name, const Environment& environment) {
  if (Contains(name, "/")) {
    RANKRUN_TRY(CheckExecutable(name));
    return name;
  }
  Error error{"it is not on PATH", ENOENT};
  if (Exists(name) && !IsFolder(name))
    error.message += "; write ./" + Printable(name) + " for the file here";
  const std::string folders = SearchPath(environment);
  for (const std::string_view folder : Split(folders, ':')) {
    const std::string path = fmt::format("{}/{}", folder.empty() ? "." : folder, name);
    const Status usable = CheckExecutable(path);
    if (usable) return path;
    if (usable.error().number == EACCES && Exists(path)) error = usable.error();
  }
  return error;
}

std::vector<int> InheritedFds() {
  std::vector<int> fds = OpenFdsAboveStderr();
  std::erase_if(fds, [](int fd) { return (fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0; });
  return fds;
}

}  // namespace rankrun
