#pragma once

#include <functional>
#include <optional>

#include "base/awaiter.h"
#include "supervisor/cleanup/run_resources.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/logs/rank_logs.h"
#include "supervisor/observe/gpu_poller.h"
#include "supervisor/policy/attempt.h"
#include "supervisor/report/outcome.h"

namespace rankrun {

// Cleans up after one attempt: shared memory, GPU memory and output, one after the other.
class AttemptCleaner {
 public:
  struct Parts {
    RunResources& resources;
    KeeperPool& keepers;
    GpuPoller& gpus;
    RankLogs& logs;
    Console& console;
    Duration kill_timeout;
    std::function<std::optional<Instant>()> told_to_stop_at;
    std::function<bool()> expects_restart;
  };
  using Then = std::function<void(Cleanup, std::string obstacle)>;

  AttemptCleaner(EventLoop& loop, Parts parts) : parts_(std::move(parts)), awaiter_(loop) {}

  void CleanUp(const Attempt& attempt, Then then);

 private:
  void AwaitGpuRelease();
  void AwaitOutput();
  void Finish();

  Parts parts_;
  Awaiter awaiter_;
  Cleanup cleanup_;
  bool has_survivors_ = false;
  Then then_;
};

}  // namespace rankrun
