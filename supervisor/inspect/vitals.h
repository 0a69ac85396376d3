#pragma once

// What `rankrun status` shows. These names are the fields of its JSON, and public interface.

#include <optional>
#include <string>
#include <vector>

#include "base/json_fields.h"
#include "supervisor/policy/stacks.h"

namespace rankrun {

// In a run's folder. A request is one line, "status" or "stacks"; the answer is JSON.
inline constexpr const char* kControlSocket = "control";

struct RankVitals {
  int rank = 0;
  int local_rank = 0;
  std::string host;
  int pid = 0;
  std::string state;
  std::optional<int> exit_code;
  int processes = 0;
  double cpu_seconds = 0;
  double cpu_percent = 0;
  Bytes ram_bytes = 0;  // all that counts against the budget: the next three
  Bytes own_bytes = 0;
  Bytes helper_bytes = 0;
  Bytes shared_bytes = 0;
  std::optional<Bytes> ram_budget_bytes;
  std::optional<Bytes> vram_bytes;
  std::optional<Bytes> vram_budget_bytes;
  std::optional<double> trend_bytes_per_second;
  std::optional<double> seconds_to_limit;
  double seconds_since_output = 0;
  std::vector<Bytes> recent_ram_bytes;
};

struct JobVitals {
  std::string run_id;
  std::string host;
  int pid = 0;
  std::string command;
  std::string state;
  double uptime_seconds = 0;
  int attempts = 0;
  int restarts = 0;
  int max_restarts = 0;
  int recycles = 0;
  int reforms = 0;
  int nodes = 1;
  int silent_nodes = 0;
  std::vector<RankVitals> ranks;
};

RANKRUN_FIELDS(RankVitals, rank, local_rank, host, pid, state, exit_code, processes, cpu_seconds,
               cpu_percent, ram_bytes, own_bytes, helper_bytes, shared_bytes, ram_budget_bytes,
               vram_bytes, vram_budget_bytes, trend_bytes_per_second, seconds_to_limit,
               seconds_since_output, recent_ram_bytes)
RANKRUN_FIELDS(JobVitals, run_id, host, pid, command, state, uptime_seconds, attempts, restarts,
               max_restarts, recycles, reforms, nodes, silent_nodes, ranks)
RANKRUN_FIELDS(Frame, file, line, function, source)
RANKRUN_FIELDS(RankStack, rank, host, pid, frames, problem)

}  // namespace rankrun
