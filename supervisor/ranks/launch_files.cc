#include "supervisor/ranks/launch_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "supervisor/ranks/save_folder.h"

namespace rankrun {

namespace {

// It exists, for os.utime, and has time 0 until it is touched.
void ResetHeartbeat(const std::string& path) {
  const timespec never[2] = {};
  if (const Result<Fd> file = Open(path, O_WRONLY | O_CREAT | O_TRUNC))
    futimens(file->get(), never);
}

}  // namespace

PreparedLaunch PrepareLaunch(LaunchOrder order) {
  if (order.state) order.state->Tend();
  std::vector<LogFiles> files = order.logs.Make();
  PreparedLaunch prepared{.mending = MendSaveFolder(*order.spec, order.saves)};
  // The script may change its folder before it looks at its arguments.
  const std::string& folder = order.spec->real_checkpoint_folder;
  const std::optional<std::string>& save = prepared.mending.last_save;
  for (RankSetting& rank : order.ranks) {
    if (save) rank.last_save = save->empty() ? folder.substr(0, folder.size() - 1) : folder + *save;
    if (rank.local_rank == 0 || rank.heartbeat_file != order.ranks[0].heartbeat_file)
      ResetHeartbeat(rank.heartbeat_file);
    prepared.ranks.push_back(
        {MakeRankCommand(*order.spec, rank), std::move(files.at(rank.local_rank))});
  }
  return prepared;
}

}  // namespace rankrun
