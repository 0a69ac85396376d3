#pragma once

#include <memory>
#include <string>
#include <vector>

#include "supervisor/cleanup/run_state.h"
#include "supervisor/keeper/rank_command.h"
#include "supervisor/logs/rank_logs.h"
#include "supervisor/model/saves.h"

namespace rankrun {

// All that an attempt needs from disks before its ranks can start. Any of it may wait for ever.
struct LaunchOrder {
  std::shared_ptr<const JobSpec> spec;
  std::shared_ptr<RunState> state;  // may be null
  AttemptFolder logs;
  Saves saves;
  std::vector<RankSetting> ranks;
};

struct LaunchFiles {
  Result<RankCommand> command;
  LogFiles files;
};

struct PreparedLaunch {
  std::vector<LaunchFiles> ranks;
  Mending mending;
};

PreparedLaunch PrepareLaunch(LaunchOrder order);

}  // namespace rankrun
