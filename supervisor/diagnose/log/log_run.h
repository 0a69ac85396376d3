#pragma once

// What a log has of one run of a job.

#include "signals/reaper.h"
#include "supervisor/diagnose/log/log_line.h"
#include "supervisor/model/log_facts.h"

namespace rankrun {

struct LogPlace {
  LogQuote quote;
  // How much other output had come before. A line about training counts for many.
  int64_t progress = 0;
};

// More than this between two places shows that the job went on after the first.
inline constexpr int64_t kWentOn = 60;

inline constexpr std::string_view kCutOff = "[the log ends within this traceback]";

struct LoggedError {
  enum class Weight {
    kIgnored,
    kMaybeCaught,
    kFromTop,  // its traceback starts where the program does, so it was probably not caught
    kFatal
  };

  LogPlace place;
  Speaker by;
  Weight weight = Weight::kMaybeCaught;
  std::string text;
  bool is_native = false;
  bool is_of_launcher = false;
  bool is_interleaved = false;
};

struct LoggedExit {
  enum class Teller {
    kTorchrun,
    kLauncher,
    kOuter  // srun or a shell, whose child may be a launcher
  };

  LogPlace place;
  Speaker of;
  Teller teller = Teller::kLauncher;
  ExitStatus status;
  pid_t pid = 0;
  std::string host;
  pid_t launcher = 0;
  bool was_stopped = false;  // by its launcher, after another had failed
  bool is_in_summary = false;
};

struct LoggedStop {
  LogPlace place;
  LogStop stop;
};

struct LoggedLine {
  LogPlace place;
  Speaker by;
};

struct LogRun {
  std::vector<LoggedError> errors;
  std::vector<LoggedExit> exits;
  std::vector<LoggedStop> stops;
  std::vector<LoggedLine> assertions;  // the first line of each of the latest floods
  std::vector<LoggedLine> suspects;    // the latest
  std::set<int> dumped_in_wait;        // ranks that had a collective open at another's timeout
  std::set<Speaker> speakers;          // with a rank
  int world_size = 0;
  int processes = 0;     // that its launchers name
  int64_t progress = 0;  // at its end
};

}  // namespace rankrun
