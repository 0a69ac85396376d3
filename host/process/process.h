#pragma once

#include <sys/types.h>

#include <cerrno>
#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"
#include "base/result.h"
#include "base/units.h"

namespace rankrun {

// Names one process for as long as the machine is up, which a pid alone does not.
// Nothing else can be signalled.
struct ProcessId {
  static constexpr uint64_t kUnknownStart = UINT64_MAX;

  // For a child that has just been made. It stays unique without /proc, until it is reaped.
  static ProcessId OfUnreapedChild(pid_t pid) { return {pid, kUnknownStart}; }
  // The same, with its start time if that can be read.
  static ProcessId OfChild(pid_t pid);

  pid_t pid = 0;
  uint64_t started = 0;  // clock ticks since boot
  // Under hidepid, /proc shows nothing of a process that is not dumpable, but its parent still
  // lists it. It is then named as the child of this parent, and `started` is the parent's.
  pid_t hidden_under = 0;
  auto operator<=>(const ProcessId&) const = default;
};

// One reading of /proc/PID/stat.
struct Process {
  ProcessId id;
  std::string name;
  char state = '?';
  pid_t parent = 0;
  int threads = 0;
  uint64_t caught_signals = 0;  // bit N-1 for signal N; up to 31
  uint64_t faults = 0;
  Duration cpu{};  // with that of the children that it has reaped
  uint64_t resident_pages = 0;
  uint64_t virtual_size = 0;
  bool forked_without_exec = false;
  bool dying = false;  // exiting, or about to take a SIGKILL
  bool is_thread = false;
  bool has_terminal = false;
  int wait_status = 0;  // once it is exiting; also 0 if that may not be read

  // Then only its pid and parent are known.
  bool hidden() const { return id.hidden_under != 0; }
  // A zombie main thread does not make a process dead while its other threads run.
  bool dead() const { return (state == 'Z' || state == 'X') && threads <= 1; }
};

std::optional<Process> ParseStat(std::string_view line);
std::optional<Process> ReadProcess(pid_t pid);
// Reads a /proc/PID/stat afresh, at less cost than opening it again.
std::optional<Process> ReadOpenStat(const Fd& stat);
bool IsAlive(ProcessId id);
// In this PID namespace, be it a zombie or one that /proc hides.
bool PidExists(pid_t pid);
// Too much by up to a clock tick.
Duration AgeOf(ProcessId id);
// In nanoseconds since the epoch, and early by a tick, as the times of files come in ticks too.
uint64_t StartedAt(ProcessId id);
// Whether no thread of the process can run until it is continued.
bool IsAtRest(const Process& process);

// The pid under which /proc shows its memory and files: another thread's, if the first has exited.
pid_t LivingThreadOf(const Process& process);

// Whether it had this variable when it began its program.
bool StartedWith(pid_t pid, const std::string& name, const std::string& value);

// Its first 4 KiB; nothing if it is stuck in the kernel.
std::vector<std::string> CommandLineOf(const Process& process);

std::vector<pid_t> AllPids();
// "python train.py (pid 12)".
std::string DescribeProcess(const Process& process);
std::string ProcPath(pid_t pid, std::string_view file);

// Signals exactly that process, never a later one that was given its pid.
bool SignalProcess(ProcessId id, int signal);
bool SignalMainThread(ProcessId id, int signal);
// Only for an unreaped child that leads the group, since nobody else can then have its number.
bool SignalGroupOf(ProcessId child, int signal);

// Fails if /proc is missing, or numbers processes by another PID namespace than ours.
Status CheckProcIsOurs();

// Lists children, through the kernel's per-thread lists or, without them, one scan of /proc.
// Use one for one pass over a tree.
class ChildFinder {
 public:
  std::vector<Process> ChildrenOf(const Process& parent);
  std::vector<Process> OwnChildren();
  // Whether a list may have been too short, because descriptors had run out.
  bool was_blind() const { return was_blind_; }

 private:
  std::optional<Process> Read(pid_t pid);
  std::vector<pid_t> ListedChildrenOf(const Process& parent);
  std::vector<Process> ScannedChildrenOf(pid_t parent);
  void NoteFailure(int number) { was_blind_ |= number == EMFILE || number == ENFILE; }

  std::optional<std::vector<Process>> everyone_;
  bool was_blind_ = false;
};

// Says which processes to leave out of a tree, along with all below them.
using Exclusion = std::function<bool(const Process&)>;

// `roots` and all below them, parents before their children.
std::vector<Process> WithDescendants(std::vector<Process> roots, const Exclusion& excluded = {});
// None if the parent has gone, whoever has its pid now.
std::vector<Process> ChildrenOf(ProcessId parent);
std::vector<Process> OwnChildren();

// Equal wherever a ProcessId means the same process: one boot, and one PID namespace.
std::string PidScope();

}  // namespace rankrun
