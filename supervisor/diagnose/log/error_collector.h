#pragma once

#include <deque>

#include "supervisor/diagnose/log/log_run.h"

namespace rankrun {

// Puts tracebacks and native errors together from the lines of many ranks. It keeps the latest few
// of each, in a bounded amount of memory.
class ErrorCollector {
 public:
  // Returns whether the line was part of an error.
  bool Add(const LogLine& line, int64_t number, int64_t progress);
  std::vector<LoggedError> Take();

 private:
  struct Stream {
    std::deque<LoggedError> errors;
    // Of the tracebacks that have begun and not ended.
    int open = 0;
    LoggedError next;
    size_t margin = 0;  // a prefix of unknown form
    int strangers = 0;  // lines of other output since its last
    bool has_header = false;
    bool has_frames = false;
    bool keeps_source = true;
    // Of the last error.
    int message_lines = 0;
    bool takes_any_line = false;
  };

  bool AddToTraceback(Stream& stream, const LogLine& line, LogPlace place);
  void BeginTraceback(Stream& stream, bool has_header);
  void AddFrame(Stream& stream, const LogLine& line);
  void EndTraceback(Stream& stream, std::string_view message, LogPlace place);
  bool Continue(Stream& stream, std::string_view text, bool is_tagged);
  void Reopen(Stream& stream);
  void Keep(Stream& stream, LoggedError error);
  void Append(std::string& text, std::string_view line);

  std::map<Speaker, Stream> streams_;
  size_t kept_bytes_ = 0;
  int64_t active_until_ = 0;  // the line after which no error can still be going on
};

}  // namespace rankrun
