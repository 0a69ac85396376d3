#pragma once

#include "host/process/cores.h"
#include "supervisor/model/snapshot.h"
#include "supervisor/observe/agents/agent_server.h"

namespace rankrun {

// Has the ranks and their loader workers sample themselves, for as long as someone keeps collecting
// that. So a `rankrun profile` that is killed leaves nothing running.
class Profiler {
 public:
  Profiler(const NodeSnapshot& node, AgentServer& agents) : node_(node), agents_(agents) {}

  // What has come since the last call.
  std::vector<RankProfile> Collect(bool with_stacks);
  // A message of samples, or that of a new loader worker.
  void Take(const PythonProcess& process, const AgentMessage& message);

 private:
  bool IsOn() const { return Clock::now() < ends_at_; }
  void Ask(int64_t python, int64_t rank);
  Cores MeasureCores();

  const NodeSnapshot& node_;
  AgentServer& agents_;
  Instant ends_at_;
  Instant stacks_end_at_;
  std::map<int64_t, int64_t> rank_of_;       // by Python, the one that is its rank
  std::map<int64_t, RankProfile> profiles_;  // by that
  CpuTicks ticks_;
};

}  // namespace rankrun
