#pragma once

// What `rankrun status` shows. These names are the fields of its JSON, and public interface.

#include <optional>
#include <string>
#include <vector>

#include "supervisor/report/wording/pace.h"

namespace rankrun {

// In a run's folder. A request is one line, such as "status" or "stop now"; the answer is JSON.
inline constexpr const char* kControlSocket = "control";

struct JobStatus {
  std::string id;  // this launcher's, as in the history
  std::string run_id;
  std::string host;
  int pid = 0;
  std::string command;
  std::string folder;  // that it was started in
  std::string gpus;    // that it has on this node, such as "0-3"
  std::string state;
  double uptime_seconds = 0;
  int attempts = 0;
  int restarts = 0;
  int max_restarts = 0;
  int recycles = 0;
  int reforms = 0;
  std::optional<int> saves;  // with --checkpoint-dir
  std::optional<double> seconds_since_save;
  PaceFigures pace;             // on this node: the steps of all attempts, and the rest lately
  bool restarts_warm = false;   // on this node, as things stand
  std::string after_next_save;  // "restart" or "stop", if that was ordered here
  int nodes = 1;
  int silent_nodes = 0;
  std::vector<Json> ranks;  // each with the keys of figures.cc
};

RANKRUN_FIELDS(JobStatus, id, run_id, host, pid, command, folder, gpus, state, uptime_seconds,
               attempts, restarts, max_restarts, recycles, reforms, saves, seconds_since_save, pace,
               restarts_warm, after_next_save, nodes, silent_nodes, ranks)

}  // namespace rankrun
