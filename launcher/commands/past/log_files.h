#pragma once

// Which files `rankrun explain` reads, and their reading.

#include "base/result.h"
#include "supervisor/diagnose/log/log_reader.h"

namespace rankrun {

struct LogSource {
  std::string path;  // "-" is standard input
  int local_rank = -1;
};

// A folder stands for the logs of the latest job in it, and of that job's last attempt.
Result<std::vector<LogSource>> FindLogs(const std::vector<std::string>& paths);
Result<ReadLog> ReadLogFrom(const LogSource& source);

}  // namespace rankrun
