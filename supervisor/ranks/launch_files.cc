#include "supervisor/ranks/launch_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace rankrun {

namespace {

// It exists, for os.utime, and has time 0 until it is touched.
void ResetHeartbeat(const std::string& path) {
  const timespec never[2] = {};
  if (const Result<Fd> file = Open(path, O_WRONLY | O_CREAT | O_TRUNC))
    futimens(file->get(), never);
}

}  // namespace

std::vector<LaunchFiles> PrepareLaunch(const LaunchOrder& order) {
  if (order.state) order.state->Tend();
  std::vector<LogFiles> files = order.logs.Make();
  std::vector<LaunchFiles> prepared;
  for (const RankSetting& rank : order.ranks) {
    if (rank.local_rank == 0 || rank.heartbeat_file != order.ranks[0].heartbeat_file)
      ResetHeartbeat(rank.heartbeat_file);
    prepared.push_back({MakeRankCommand(*order.spec, rank), std::move(files.at(rank.local_rank))});
  }
  return prepared;
}

}  // namespace rankrun
