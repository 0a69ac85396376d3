#include "host/process/process.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "base/files.h"
#include "base/text.h"
#include "host/kernel_features.h"

namespace rankrun {
namespace {

constexpr long kPidfdSendSignal = 424;  // the same on every architecture; older headers lack it
constexpr long kPidfdOpen = 434;
constexpr uint64_t kExiting = 0x4;  // the kernel's PF_ flags
constexpr uint64_t kForkedWithoutExec = 0x40;
constexpr size_t kLongestCommandShown = 60;

std::optional<Process> ReadStatAt(int folder_fd, const std::string& path) {
  const Fd stat(openat(folder_fd, path.c_str(), O_RDONLY | O_CLOEXEC));
  return stat ? ReadOpenStat(stat) : std::nullopt;
}

bool SignalThrough(const Fd& handle, pid_t pid, int signal) {
  if (syscall(kPidfdSendSignal, handle.get(), signal, nullptr, 0) == 0) return true;
  return errno != ESRCH && kill(pid, signal) == 0;  // before Linux 5.1, or under seccomp
}

bool IsUnreapedChild(pid_t pid) {
  siginfo_t info{};
  return pid > 0 && waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

bool CannotRun(char state) { return Contains("TtZX", {&state, 1}); }

}  // namespace

ProcessId ProcessId::OfChild(pid_t pid) {
  const std::optional<Process> child = ReadProcess(pid);
  return child && child->parent == getpid() ? child->id : OfUnreapedChild(pid);
}

std::optional<Process> ParseStat(std::string_view line) {
  // The name may hold anything, brackets and spaces included.
  const size_t open = line.find(" (");
  const size_t close = line.rfind(')');
  if (open == std::string_view::npos || close == std::string_view::npos || close < open + 2) {
    return std::nullopt;
  }
  const std::vector<std::string_view> words = Words(line.substr(close + 1));
  constexpr size_t kFirstField = 3;  // as proc(5) numbers them
  if (words.size() + kFirstField <= 34) return std::nullopt;
  const auto field = [&](size_t number) {
    return ToNumber<uint64_t>(words[number - kFirstField]).value_or(0);
  };
  const std::optional<pid_t> pid = ToNumber<pid_t>(line.substr(0, open));
  if (!pid) return std::nullopt;
  return Process{
      .id = {*pid, field(22)},
      .name = std::string(line.substr(open + 2, close - open - 2)),
      .state = words[0][0],
      .parent = static_cast<pid_t>(field(4)),
      .threads = static_cast<int>(field(20)),
      .caught_signals = field(34),
      .faults = field(10) + field(12),
      .cpu = Duration(1s) / sysconf(_SC_CLK_TCK) *
             static_cast<int64_t>(
                 std::min<uint64_t>(field(14) + field(15) + field(16) + field(17), 1ULL << 38)),
      .resident_pages = field(24),
      .virtual_size = field(23),
      .forked_without_exec = (field(9) & kForkedWithoutExec) != 0,
      .dying =
          ((field(9) & kExiting) != 0 && field(20) <= 1) || ((field(31) >> (SIGKILL - 1)) & 1) != 0,
      .is_thread = words.size() + kFirstField > 38 && words[38 - kFirstField] == "-1",
      .has_terminal = field(7) != 0,
      .wait_status = words.size() + kFirstField > 52 ? static_cast<int>(field(52) & 0xffff) : 0};
}

std::optional<Process> ReadOpenStat(const Fd& stat) {
  char line[1024];
  const ssize_t length = pread(stat.get(), line, sizeof line, 0);
  return length > 0 ? ParseStat({line, static_cast<size_t>(length)}) : std::nullopt;
}

std::string ProcPath(pid_t pid, std::string_view file) {
  return fmt::format("/proc/{}/{}", pid, file);
}

std::optional<Process> ReadProcess(pid_t pid) {
  return ReadStatAt(AT_FDCWD, ProcPath(pid, "stat"));
}

bool IsAlive(ProcessId id) {
  if (id.started == ProcessId::kUnknownStart) return IsUnreapedChild(id.pid);
  if (id.hidden_under != 0) {
    const std::optional<Process> parent = ReadProcess(id.hidden_under);
    return parent && parent->id.started == id.started &&
           std::ranges::count(ChildFinder().ChildrenOf(*parent), id.pid,
                              [](const Process& child) { return child.id.pid; }) > 0;
  }
  const std::optional<Process> process = ReadProcess(id.pid);
  return process && process->id == id && !process->dead();
}

bool PidExists(pid_t pid) { return pid > 0 && (getpgid(pid) >= 0 || errno != ESRCH); }

Duration AgeOf(ProcessId id) {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  const Duration tick = Duration(1s) / sysconf(_SC_CLK_TCK);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec) -
         static_cast<int64_t>(id.started) * tick;
}

uint64_t StartedAt(ProcessId id) {
  const auto started = std::chrono::system_clock::now() - AgeOf(id) - 10ms;
  return std::chrono::nanoseconds(started.time_since_epoch()).count();
}

bool IsAtRest(const Process& process) {
  if (!CannotRun(process.state)) return false;
  if (process.threads <= 1) return true;
  const std::string tasks = ProcPath(process.id.pid, "task");
  const std::vector<std::string> threads = ListFolder(tasks);
  return std::all_of(threads.begin(), threads.end(), [&](const std::string& thread) {
    const auto reading = ReadStatAt(AT_FDCWD, fmt::format("{}/{}/stat", tasks, thread));
    return !reading || CannotRun(reading->state);
  });
}

pid_t LivingThreadOf(const Process& process) {
  if (process.state != 'Z') return process.id.pid;
  for (const std::string& name : ListFolder(ProcPath(process.id.pid, "task"))) {
    if (const auto thread = ToNumber<pid_t>(name); thread && thread != process.id.pid)
      return *thread;
  }
  return process.id.pid;
}

bool StartedWith(pid_t pid, const std::string& name, const std::string& value) {
  const std::string variables = ReadFile(ProcPath(pid, "environ"), 4 * kMiB).value_or("");
  return std::ranges::count(Split(variables, '\0'), name + "=" + value) > 0;
}

std::vector<std::string> CommandLineOf(const Process& process) {
  // Reading it takes a lock that a process stuck in the kernel may hold for ever.
  const std::string text =
      process.state == 'D' ? "" : ReadFile(ProcPath(process.id.pid, "cmdline"), 4096).value_or("");
  std::vector<std::string> words;
  for (const std::string_view word : Split(text, '\0')) {
    if (!word.empty()) words.emplace_back(word);
  }
  return words;
}

std::vector<pid_t> AllPids() {
  std::vector<pid_t> pids;
  for (const std::string& name : ListFolder("/proc")) {
    if (const auto pid = ToNumber<pid_t>(name)) pids.push_back(*pid);
  }
  return pids;
}

std::string DescribeProcess(const Process& process) {
  if (process.hidden()) return fmt::format("a process that /proc hides (pid {})", process.id.pid);
  std::vector<std::string> words = CommandLineOf(process);
  for (std::string& word : words) {
    if (word.starts_with('/')) word = BaseName(word);
  }
  std::string command = words.empty() ? process.name : Join(words, " ");
  if (command.size() > kLongestCommandShown)
    command = command.substr(0, kLongestCommandShown) + "...";
  return fmt::format("{} (pid {})", Printable(command), process.id.pid);
}

bool SignalProcess(ProcessId id, int signal) {
  if (id.pid <= 0) return false;
  const auto signal_child = [&] { return IsUnreapedChild(id.pid) && kill(id.pid, signal) == 0; };
  if (id.started == ProcessId::kUnknownStart) return signal_child();
  if (id.hidden_under != 0) {
    const Fd handle(static_cast<int>(syscall(kPidfdOpen, id.pid, 0)));
    return IsAlive(id) && SignalThrough(handle, id.pid, signal);
  }
  // An open /proc/PID stays with its process, so the check and the signal cannot be split by reuse.
  const Fd folder(open(ProcPath(id.pid, "").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const std::optional<Process> process = folder ? ReadStatAt(folder.get(), "stat") : std::nullopt;
  if (!process) return signal_child();  // descriptors have run out, or /proc hides it by now
  return process->id == id && SignalThrough(folder, id.pid, signal);
}

bool SignalMainThread(ProcessId id, int signal) {
  return IsAlive(id) && syscall(SYS_tgkill, id.pid, id.pid, signal) == 0;
}

bool SignalGroupOf(ProcessId child, int signal) {
  return child.pid > 1 && IsUnreapedChild(child.pid) && kill(-child.pid, signal) == 0;
}

Status CheckProcIsOurs() {
  if (ReadLink("/proc/self").value_or("") == std::to_string(getpid())) return kOk;
  return Fail(
      "/proc is missing or belongs to another PID namespace, so the job's processes cannot be "
      "told from others; mount it (unshare has --mount-proc)");
}

std::optional<Process> ChildFinder::Read(pid_t pid) {
  errno = 0;
  std::optional<Process> process = ReadProcess(pid);
  if (!process) NoteFailure(errno);
  return process;
}

std::vector<pid_t> ChildFinder::ListedChildrenOf(const Process& parent) {
  const pid_t pid = parent.id.pid;
  const std::vector<std::string> threads =
      parent.threads == 1 ? std::vector{std::to_string(pid)} : ListFolder(ProcPath(pid, "task"));
  if (threads.empty()) NoteFailure(errno);
  std::vector<pid_t> pids;
  for (const std::string& thread : threads) {
    const Result<std::string> list =
        ReadFile(fmt::format("/proc/{}/task/{}/children", pid, thread));
    if (!list) {
      NoteFailure(list.error().number);
      continue;
    }
    for (const std::string_view word : Words(*list))
      pids.push_back(ToNumber<pid_t>(word).value_or(0));
  }
  return pids;
}

std::vector<Process> ChildFinder::ScannedChildrenOf(pid_t parent) {
  if (!everyone_) {
    everyone_.emplace();
    for (const pid_t other : AllPids()) {
      if (auto process = Read(other)) everyone_->push_back(std::move(*process));
    }
    was_blind_ |= everyone_->empty();
  }
  std::vector<Process> children;
  std::ranges::copy_if(*everyone_, std::back_inserter(children),
                       [&](const Process& process) { return process.parent == parent; });
  return children;
}

std::vector<Process> ChildFinder::ChildrenOf(const Process& parent) {
  std::vector<Process> children;
  const pid_t pid = parent.id.pid;
  if (parent.hidden() || !KernelListsChildren()) {
    children = ScannedChildrenOf(pid);
  } else {
    for (const pid_t listed : ListedChildrenOf(parent)) {
      if (std::optional<Process> child = Read(listed)) {
        if (child->parent == pid) children.push_back(std::move(*child));
      } else if ((errno == ENOENT || errno == EPERM) && PidExists(listed)) {
        children.push_back({.id = {listed, parent.id.started, pid}, .parent = pid});
      }
    }
  }
  if (children.empty()) return children;
  // Had the parent's pid been reused meanwhile, these would be a stranger's children.
  if (parent.hidden() ? !IsAlive(parent.id) : Read(pid).value_or(Process()).id != parent.id)
    children.clear();
  return children;
}

std::vector<Process> ChildFinder::OwnChildren() {
  const std::optional<Process> self = Read(getpid());
  return self ? ChildrenOf(*self) : std::vector<Process>();
}

std::vector<Process> WithDescendants(std::vector<Process> roots, const Exclusion& excluded) {
  ChildFinder finder;
  std::set<ProcessId> seen;
  const auto is_skipped = [&](const Process& process) {
    return !seen.insert(process.id).second || (excluded && excluded(process));
  };
  std::erase_if(roots, is_skipped);
  for (size_t at = 0; at < roots.size(); ++at) {
    for (Process& child : finder.ChildrenOf(roots[at])) {
      if (!is_skipped(child)) roots.push_back(std::move(child));
    }
  }
  return roots;
}

std::vector<Process> ChildrenOf(ProcessId parent) {
  const std::optional<Process> process = ReadProcess(parent.pid);
  const bool is_same =
      process && (parent.started == ProcessId::kUnknownStart ? IsUnreapedChild(parent.pid)
                                                             : process->id == parent);
  return is_same ? ChildFinder().ChildrenOf(*process) : std::vector<Process>();
}

std::vector<Process> OwnChildren() { return ChildFinder().OwnChildren(); }

std::string PidScope() {
  return fmt::format("{} {}", Trim(ReadFile("/proc/sys/kernel/random/boot_id").value_or("")),
                     ReadLink("/proc/self/ns/pid").value_or(""));
}

}  // namespace rankrun
