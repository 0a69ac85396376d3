#include "supervisor/observe/job_trees.h"

namespace rankrun {

std::vector<Process> JobTrees::ProcessesOf(int slot) const {
  const LeftRunning excluded{left_running.patterns, left_running.tag, ranks.at(slot).pid};
  std::vector<Process> tree = WithDescendants(ChildrenOf(keepers.at(slot)), excluded);
  std::erase_if(tree, [](const Process& process) { return process.dead(); });
  return tree;
}

std::optional<RankId> JobTrees::OwnerOf(pid_t pid) const {
  constexpr int kDeepest = 1000;
  if (left_running.IsMarked(pid)) return std::nullopt;
  const auto inner = ranks.begin() + std::ssize(keepers);
  auto nearest = ranks.end();
  for (int depth = 0; depth < kDeepest && pid > 1; ++depth) {
    if (nearest == ranks.end()) nearest = std::ranges::find(inner, ranks.end(), pid, &RankId::pid);
    pid = ReadProcess(pid).value_or(Process()).parent;
    if (const auto keeper = std::ranges::find(keepers, pid, &ProcessId::pid);
        pid > 0 && keeper != keepers.end())
      return nearest != ranks.end() ? *nearest : ranks[keeper - keepers.begin()];
  }
  return std::nullopt;
}

std::set<pid_t> JobTrees::Pids() const {
  std::set<pid_t> pids = recent_pids;
  for (int slot = 0; slot < std::ssize(keepers); ++slot) {
    for (const Process& process : ProcessesOf(slot)) pids.insert(process.id.pid);
  }
  std::erase_if(pids, [this](pid_t pid) { return left_running.IsMarked(pid); });
  return pids;
}

}  // namespace rankrun
