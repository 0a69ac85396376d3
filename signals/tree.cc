#include "signals/tree.h"

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <map>
#include <thread>
#include <utility>

#include "base/files.h"
#include "base/units.h"
#include "host/kernel_features.h"

namespace rankrun {
namespace {

// A fork that is under way completes although its caller is being stopped, and takes this long
// only for a very large process. One that sleeps in the kernel (in vfork, say) may never stop.
constexpr Duration kPatienceForRest = 100ms;
constexpr Duration kLongestFreeze = 2s;

bool Catches(const Process& process, int signal) {
  constexpr int kHighestListed = 31;
  return signal <= kHighestListed && ((process.caught_signals >> (signal - 1)) & 1) != 0;
}

// Programs that only wait for the real one.
bool IsWrapper(const Process& process) {
  constexpr std::array kWrappers = {"sh",    "bash",  "dash", "ash",  "zsh",     "ksh",
                                    "csh",   "tcsh",  "fish", "time", "timeout", "tee",
                                    "sleep", "flock", "uv",   "conda"};
  const std::string program = BaseName(ReadLink(ProcPath(process.id.pid, "exe")).value_or(""));
  return std::ranges::any_of(
      kWrappers, [&](const char* name) { return program == name || process.name == name; });
}

// A bash with an EXIT trap catches every fatal signal, only to run that trap and die.
bool CatchesEverything(const Process& process) {
  return Catches(process, SIGVTALRM) && Catches(process, SIGXCPU) && Catches(process, SIGILL);
}

}  // namespace

std::vector<Process> Freeze(const FindRoots& find_roots, const Exclusion& excluded) {
  std::vector<Process> frozen;
  std::map<ProcessId, Instant> found_at;
  const Instant began = Clock::now();
  bool was_waiting = false;
  for (Duration pause = 50us; Clock::now() - began < kLongestFreeze;) {
    bool found_new = false;
    bool waiting = false;
    const bool is_late = Clock::now() - began > kLongestFreeze / 4;
    ChildFinder finder;
    std::vector<Process> pass = find_roots();
    for (size_t at = 0; at < pass.size(); ++at) {
      const Process process = pass[at];
      if (excluded && !found_at.contains(process.id) && excluded(process)) continue;
      // A new zombie counts too: its children may have moved to a root that was listed earlier.
      const auto [entry, is_new] = found_at.try_emplace(process.id, Clock::now());
      found_new |= is_new;
      if (process.dead()) continue;
      if (is_new) frozen.push_back(process);
      if (!IsAtRest(process) && SignalProcess(process.id, SIGSTOP) && !process.hidden() &&
          Clock::now() - entry->second < kPatienceForRest) {
        waiting = true;
        // Its children wait their turn: a shell that sees one stop takes it for finished.
        if (!is_late) continue;
      }
      for (Process& child : finder.ChildrenOf(process)) pass.push_back(std::move(child));
    }
    // One that was waited for may have exited instead, after this pass had listed the roots.
    if (const bool came_to_rest = std::exchange(was_waiting, waiting) && !waiting;
        found_new || came_to_rest) {
      pause = 50us;
    } else if (!waiting) {
      break;
    } else {
      std::this_thread::sleep_for(pause);
      pause = std::min<Duration>(2 * pause, 5ms);
    }
  }
  return frozen;
}

void Thaw(const std::vector<Process>& frozen) { SignalEach(frozen, SIGCONT); }

void SignalEach(const std::vector<Process>& processes, int signal) {
  std::for_each(processes.rbegin(), processes.rend(),
                [&](const Process& process) { SignalProcess(process.id, signal); });
}

std::vector<Process> KillTree(const FindRoots& find_roots, const Exclusion& excluded) {
  std::vector<Process> frozen = Freeze(find_roots, excluded);
  SignalEach(frozen, SIGKILL);
  return frozen;
}

std::vector<Process> TopmostHandlers(const std::vector<Process>& tree, pid_t leader, int signal) {
  constexpr int kDepthOfAdopted = INT_MAX / 4;
  constexpr int kLastResort = INT_MAX / 2;
  std::map<pid_t, int> depths;
  std::vector<Process> topmost;
  int least_order = INT_MAX;
  for (const Process& process : tree) {
    const auto parent = depths.find(process.parent);
    const int depth = process.id.pid == leader ? 0
                      : parent == depths.end() ? kDepthOfAdopted
                                               : parent->second + 1;
    depths[process.id.pid] = depth;
    if (process.dead() ||
        (KernelShowsSignalHandlers() ? !Catches(process, signal) : IsWrapper(process)))
      continue;
    const int order = depth + (CatchesEverything(process) ? kLastResort : 0);
    if (order > least_order) continue;
    if (order < least_order) topmost.clear();
    least_order = order;
    topmost.push_back(process);
  }
  return topmost;
}

}  // namespace rankrun
