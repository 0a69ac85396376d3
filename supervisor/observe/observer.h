#pragma once

#include "base/console.h"
#include "rendezvous/store/store_server.h"
#include "supervisor/observe/agents/profiler.h"
#include "supervisor/observe/gpu_poller.h"
#include "supervisor/observe/inspector.h"
#include "supervisor/observe/memory/memory_sampler.h"
#include "supervisor/policy/node_policy.h"

namespace rankrun {

// Keeps the NodeSnapshot: it joins what the keepers, the agents and the samplers tell, and says
// when there is news.
class Observer {
 public:
  struct Handlers {
    std::function<void(News)> news;
    std::function<void()> imports_noted;
    std::function<void(int64_t python, const AgentMessage&)> debugging;
    std::function<Bytes(int slot)> bytes_teed;
    std::function<const StoreServer*()> store;  // null unless this launcher serves it
  };
  struct Parts {
    const JobSpec& spec;
    const NodePolicy& policy;
    const RunResources& resources;
    const KeeperPool& keepers;
    Console& console;
  };

  Observer(EventLoop& loop, Parts parts, MemoryPools pools, Handlers handlers);

  Status Start();
  // Call after each step of the policy. Returns whether an attempt has begun.
  bool FollowPolicy();
  void NoteResumed();
  // As of now. It reads nothing but the launcher's own memory.
  NodeSnapshot& Snapshot();
  JobTrees Trees();

  const AttemptState& attempt() const { return node_.attempt; }
  AgentServer& agents() { return agents_; }
  Profiler& profiler() { return profiler_; }
  const MemorySampler& memory() const { return memory_; }
  GpuPoller& gpus() { return gpus_; }
  Inspector& inspector() { return inspector_; }

 private:
  AgentServer::Handlers AgentHandlers();
  void BeginAttempt();
  void DirectSampler();
  void OnSamples(const MemorySampler::Samples& samples, News news);
  void OnGpuNews(News news);

  EventLoop& loop_;
  Parts parts_;
  Handlers handlers_;
  NodeSnapshot node_;
  bool has_warned_of_descriptors_ = false;
  bool has_read_quota_ = false;
  Timer direct_sampler_{loop_, [this] { DirectSampler(); }};
  AgentServer agents_;
  Profiler profiler_{node_, agents_};
  MemorySampler memory_;
  GpuPoller gpus_;
  Inspector inspector_;
};

}  // namespace rankrun
