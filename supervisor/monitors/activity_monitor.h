#pragma once

#include <functional>
#include <map>
#include <vector>

#include "supervisor/agents/stack_collector.h"
#include "supervisor/monitors/memory_monitor.h"
#include "supervisor/policy/attempt.h"
#include "supervisor/policy/detectors/activity.h"

namespace rankrun {

// Keeps, on the loop, the latest of what this node's ranks are doing, and gets their stacks.
class ActivityMonitor {
 public:
  struct Tree {
    SampledRank latest;
    ActivityTracker activity{Clock::now()};
  };
  // As users count them: one that the command has started, or else one that rankrun has.
  struct Rank {
    int rank = 0;
    int local_rank = 0;
    int slot = 0;
    bool is_inner = false;
    pid_t pid = 0;
    int64_t process = 0;  // its Python's number, if it has one
    bool is_running = false;
    bool is_gone = false;  // with all its processes
    std::optional<int> exit_code;
    Tree* tree = nullptr;
  };
  struct Stack {
    Rank of;
    RankStack stack;
    StackProblem problem = StackProblem::kNone;
  };
  using OnStacks = std::function<void(const std::vector<Stack>&)>;

  ActivityMonitor(EventLoop& loop, AgentServer& agents, const KeeperPool& keepers)
      : agents_(agents), collector_(loop, agents, keepers) {}

  void BeginAttempt(const Attempt& attempt, int first_rank);
  void Add(const Samples& samples, const std::function<Bytes(int slot)>& teed);
  void OnResumed();
  // Of the ranks that are running.
  void GetStacks(OnStacks then, StackCollector::Fate fate = StackCollector::Fate::kMayLive);

  std::vector<Rank> Ranks();
  // All that is under one keeper.
  const Tree& SlotTree(int slot) { return slots_[slot]; }

 private:
  void AddLoaders(std::vector<Stack> stacks, StackCollector::Fate fate, OnStacks then);

  AgentServer& agents_;
  StackCollector collector_;
  const Attempt* attempt_ = nullptr;
  int first_rank_ = 0;
  // Entries stay, since a Rank may be held for a while.
  std::map<int, Tree> slots_;
  std::map<int, Tree> inner_;
};

// Nothing for a worker that has no batch to make.
std::optional<LoaderStack> LoaderStackOf(const StackCollector::Stack& stack);

}  // namespace rankrun
