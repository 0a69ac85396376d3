#pragma once

#include "supervisor/diagnose/log/error_collector.h"

namespace rankrun {

// What one log has, when it may hold several runs.
struct ReadLog {
  LogRun last;
  LogRun before;  // the latest earlier one that failed
  int earlier_failures = 0;
  int64_t lines = 0;
  std::optional<LogQuote> rankrun;  // its last block, if the job ran under it
};

// Reads a log of any size in pieces, and keeps only what may bear on a failure.
class LogReader {
 public:
  // A line that is longer is read as several.
  static constexpr size_t kLongestLine = 256 * kKiB;

  // `local_rank` is that of a file in torchrun's --log-dir.
  explicit LogReader(int local_rank = -1) : local_rank_(local_rank) {}

  void Add(std::string_view bytes);
  ReadLog Finish();

 private:
  void AddLine(std::string_view text);
  void Note(const LogLine& line);
  void NoteOrdinary(const LogLine& line);
  void NoteTorchrun(const LogLine& line);
  void NoteExit(LoggedExit exit, const LogLine& line);
  void NoteStop(LogStop stop, const LogLine& line);
  void EndRun();
  LogPlace PlaceOf(const LogLine& line) const;
  LogRun& run() { return log_.last; }

  int local_rank_;
  std::string unfinished_;
  ReadLog log_;
  ErrorCollector errors_;
  int64_t progress_ = 0;
  int64_t weighs_until_ = 0;
  Speaker last_speaker_;
  std::set<pid_t> stopped_;
  std::map<int, LoggedExit> summaries_;  // the record that is being read, by task
};

}  // namespace rankrun
