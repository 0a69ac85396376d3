#include "signals/tree.h"

#include <algorithm>
#include <climits>
#include <csignal>
#include <map>
#include <set>
#include <thread>

#include "base/units.h"

namespace rankrun {
namespace {

// A fork that is under way completes although its caller is being stopped, and takes this long
// only for a very large process. One that sleeps in the kernel (in vfork, say) may never stop.
constexpr Duration kPatienceForRest = 100ms;
constexpr Duration kLongestFreeze = 2s;

}  // namespace

std::vector<Process> Freeze(const FindRoots& find_roots) {
  std::vector<Process> frozen;
  std::set<ProcessId> known;
  const Instant began = Clock::now();
  Instant last_found_at = began;
  Duration pause = 100us;
  while (Clock::now() - began < kLongestFreeze) {
    bool found_new = false;
    bool all_at_rest = true;
    ChildFinder finder;
    std::vector<Process> pass = find_roots();
    for (size_t at = 0; at < pass.size(); ++at) {
      const Process process = pass[at];
      // A new zombie counts too: its children may have moved to a root that was listed earlier.
      const bool is_new = known.insert(process.id).second;
      found_new |= is_new;
      if (process.dead()) continue;
      if (is_new) frozen.push_back(process);
      if (is_new || !IsAtRest(process)) {
        if (SignalProcess(process.id, SIGSTOP)) all_at_rest = false;
      }
      for (Process& child : finder.ChildrenOf(process)) pass.push_back(std::move(child));
    }
    if (found_new) {
      last_found_at = Clock::now();
    } else if (all_at_rest || Clock::now() - last_found_at > kPatienceForRest) {
      break;
    } else {
      std::this_thread::sleep_for(pause);
      pause = std::min<Duration>(2 * pause, 10ms);
    }
  }
  return frozen;
}

void Thaw(const std::vector<Process>& frozen) {
  std::for_each(frozen.rbegin(), frozen.rend(),
                [](const Process& process) { SignalProcess(process.id, SIGCONT); });
}

void SignalEach(const std::vector<Process>& processes, int signal) {
  for (const Process& process : processes) SignalProcess(process.id, signal);
}

std::vector<Process> KillTree(const FindRoots& find_roots) {
  std::vector<Process> frozen = Freeze(find_roots);
  SignalEach(frozen, SIGKILL);
  return frozen;
}

std::vector<Process> TopmostHandlers(const std::vector<Process>& tree, pid_t leader, int signal) {
  constexpr int kDepthOfAdopted = INT_MAX / 2;
  constexpr int kHighestListedSignal = 31;
  std::map<pid_t, int> depths;
  std::vector<Process> topmost;
  int least_depth = INT_MAX;
  for (const Process& process : tree) {
    const auto parent = depths.find(process.parent);
    const int depth = process.id.pid == leader ? 0
                      : parent == depths.end() ? kDepthOfAdopted
                                               : parent->second + 1;
    depths[process.id.pid] = depth;
    const bool handles =
        signal <= kHighestListedSignal && ((process.caught_signals >> (signal - 1)) & 1) != 0;
    if (!handles || process.dead() || depth > least_depth) continue;
    if (depth < least_depth) topmost.clear();
    least_depth = depth;
    topmost.push_back(process);
  }
  return topmost;
}

}  // namespace rankrun
