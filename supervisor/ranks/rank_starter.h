#pragma once

#include <functional>
#include <memory>

#include "base/background.h"
#include "supervisor/cleanup/run_resources.h"
#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/logs/rank_logs.h"
#include "supervisor/ranks/launch_files.h"

namespace rankrun {

// Starts an attempt's ranks, once the disks have given what they need.
class RankStarter {
 public:
  RankStarter(EventLoop& loop, const JobSpec& spec, const RunResources& resources, RankLogs& logs,
              KeeperPool& keepers, Console& console);

  // `then` hears whether they were started, and not abandoned.
  void Start(const action::StartAttempt& start, const std::string& timer_file,
             std::function<void(bool)> then);
  bool is_waiting() const { return phase_ != Phase::kDone; }
  // Whether the ranks had not started yet, and now never will.
  bool Abandon();

 private:
  enum class Phase { kDone, kWaitingForDisk, kAbandoned };

  RankSetting SettingFor(int rank, const action::StartAttempt& start,
                         const std::string& timer_file) const;
  void Tell(const Mending& mending, const action::StartAttempt& start);
  void Launch(std::vector<LaunchFiles> prepared, bool is_preflight);

  std::shared_ptr<const JobSpec> spec_;  // a copy, for threads
  const RunResources& resources_;
  RankLogs& logs_;
  KeeperPool& keepers_;
  Console& console_;
  Background background_;
  Timer slow_start_;
  Phase phase_ = Phase::kDone;
};

}  // namespace rankrun
