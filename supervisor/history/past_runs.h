#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "supervisor/history/history_folder.h"

namespace rankrun {

struct PastLauncher {
  // kSilent: it has no ending, and whether it was killed cannot be told from here.
  enum class State { kEnded, kRunning, kKilled, kSilent };

  HistoryEntry entry;
  Json header;
  Json ending;
  std::string gpus;
  double last_heard = 0;  // Unix time
  State state = State::kEnded;
};

// One job, as its nodes have kept it.
struct PastRun {
  std::vector<PastLauncher> launchers;  // the one that knows most of the ending is first
  std::string id;
  double started = 0;
  double last_heard = 0;

  const PastLauncher& main() const { return launchers.front(); }
  bool is_running() const { return main().state == PastLauncher::State::kRunning; }
  // By its run id, or the id or pid of any of its launchers.
  bool IsNamed(const std::string& name) const;
  std::vector<std::string> Folders() const;
};

// The one that was last heard of comes first.
Result<std::vector<PastRun>> LoadPastRuns();
// A running launcher of another job than that of the entry `own`, with this --checkpoint-dir.
std::optional<PastLauncher> FindOtherJobSavingIn(const std::string& folder, const std::string& own);
// "last", an id, a launcher's pid, the start of a run id, or a part of the command.
Result<PastRun> FindPastRun(const std::string& wanted);
// What to say if `last` has passed over a job that began later and still runs.
std::optional<std::string> DescribeNewerRun(const PastRun& last);

}  // namespace rankrun
