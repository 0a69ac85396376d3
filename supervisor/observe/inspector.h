#pragma once

#include "base/background.h"
#include "host/process/activity.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/observe/job_trees.h"
#include "supervisor/observe/stack_dumper.h"

namespace rankrun {

// Brings into the snapshot what costs too much for each sample: stacks, each process with its
// traffic, heartbeats and addresses. All that can wait is done off the loop.
class Inspector {
 public:
  struct Parts {
    const JobSpec& spec;
    NodeSnapshot& node;
    AgentServer& agents;
    const KeeperPool& keepers;
    std::function<JobTrees()> trees;
    std::function<std::string(int slot)> heartbeat_file;
  };
  using Then = std::function<void()>;

  Inspector(EventLoop& loop, Parts parts)
      : loop_(loop), parts_(std::move(parts)), background_(loop) {}

  // It never calls back once another attempt has begun.
  void Inspect(const Inspection& what, const Then& then);

 private:
  struct SeenProcess {
    ProcessSample sample;
    std::map<uint64_t, TcpConnection> connections;
    bool is_hidden = false;
  };
  using SeenTrees = std::vector<std::vector<SeenProcess>>;
  using Stamp = std::pair<time_t, long>;

  // Runs `work` on a thread. `take` gets nothing if that is late.
  template <typename T>
  void Run(Duration patience, std::function<T()> work, std::function<void(std::optional<T>&)> take);
  void ReadHeartbeats(const Then& then);
  void FindDumps(const Then& then);
  void LookUpAddresses(Duration patience, const Then& then);
  void ListProcesses(const Then& then);
  void NoteProcesses(const SeenTrees& trees);
  void AskForStacks(const Inspection& what, const Then& then);
  void ExamineForStacks(const std::vector<int64_t>& pythons, bool is_ending, const Then& then);

  EventLoop& loop_;
  Parts parts_;
  Background background_;
  std::list<Awaiter> awaiters_;
  std::map<int, Stamp> heartbeats_;
  std::map<uint64_t, Bytes> transferred_;  // by socket
  Instant listed_at_;
};

}  // namespace rankrun
