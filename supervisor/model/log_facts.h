#pragma once

// What only the log of a job that ran under another launcher has to say.

#include "base/json_fields.h"

namespace rankrun {

// A line that the cause rests on.
struct LogQuote {
  std::string file;  // if there are several
  int64_t line = 0;
  std::string text;
};
RANKRUN_FIELDS(LogQuote, file, line, text)

// The job was ended from outside.
struct LogStop {
  // From the least telling to the most.
  enum class Kind {
    kSignal,
    kCancelled,
    kRequeued,
    kPreempted,
    kTimeLimit,
    kNodeFailure,
    kOutOfMemory
  };

  Kind kind = Kind::kSignal;
  int signal = 0;
};
RANKRUN_FIELDS(LogStop, kind, signal)

// No rank has failed but by waiting too long.
struct LogTimeouts {
  std::map<std::string, std::set<int>> ranks_by_call;
  std::set<int> absent;  // that would have said so in this log, had they waited
  bool have_all_waited = false;
  bool calls_differ = false;  // under one number of one group
};
RANKRUN_FIELDS(LogTimeouts, ranks_by_call, absent, have_all_waited, calls_differ)

// Something that the log cannot tell.
struct LogGap {
  enum class Kind { kRank, kLocalRank, kReason, kCulprit, kGpu, kInterleaved, kEnd };

  Kind kind = Kind::kRank;
};
RANKRUN_FIELDS(LogGap, kind)

}  // namespace rankrun
