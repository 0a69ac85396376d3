#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/result.h"
#include "supervisor/history/history.h"

namespace rankrun {

struct RankCurve {
  struct Sample {
    double time = 0;  // since the run's start
    int attempt = 0;
    MemoryPoint point;
  };

  std::string host;
  std::vector<Sample> samples;

  Bytes Peak(Bytes (*of)(const MemoryPoint&)) const;
};

// One job, from the histories of all its nodes.
struct RecordedRun {
  std::string run_id;
  std::string command;
  std::vector<std::string> hosts;
  double started = 0;  // Unix time
  double seconds = 0;
  std::vector<Json> events;                  // in order, with `time` since the start, and `host`
  std::vector<Json> reports;                 // of each node that saw the end
  std::vector<Json> cleanups;                // which add up to all that was cleaned
  std::vector<std::string> hosts_with_gaps;  // a disk was full or stuck
  std::map<int, double> steps_began;         // by attempt
  std::map<int, RankCurve> ranks;
  std::string folder;  // the first of those given that holds a part of it
  int other_runs = 0;  // earlier ones in the same folders
};

// The latest job in or below these folders. Lines that were cut short are skipped.
Result<RecordedRun> LoadRecordedRun(const std::vector<std::string>& folders);

}  // namespace rankrun
