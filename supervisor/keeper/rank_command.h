#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "supervisor/model/job_spec.h"
#include "supervisor/model/recovery.h"

namespace rankrun {

struct RankCommand {
  std::string program;  // a path
  std::vector<std::string> argv;
  Environment environment;
  CpuSet cpus;  // empty: not bound
};

// What is known only once an attempt starts. An empty path switches its feature off.
struct RankSetting {
  int local_rank = 0;
  Placement placement;
  int attempt = 0;
  int restarts = 0;
  int max_restarts = 0;
  bool is_preflight = false;
  bool is_preloader = false;  // it gets only the variables that every rank would
  std::string store_address;
  std::string store_port;
  std::string error_file;
  std::string timer_file;
  std::string heartbeat_file;
  std::string agent_folder;
  std::string run_folder;
  std::string journal_library;
  std::string journal;
  std::string journal_spare;
  std::string output_rings;
  std::vector<GpuSeat> gpus;  // if they differ from those that rankrun was given
  bool times_nccl = false;
  bool blocks_launches = false;
  std::optional<std::string> last_save;
};

// Fails if the program cannot be run.
Result<RankCommand> MakeRankCommand(const JobSpec& spec, const RankSetting& setting);
// An abstract name, which no cleaner of /tmp removes in a long run.
std::string SavesSocketOf(const std::string& run_folder);
int ExitCodeForUnrunnable(const Error& error);

}  // namespace rankrun
