#pragma once

// Which part of a log is about the end of its last run.

#include "supervisor/diagnose/log/log_reader.h"

namespace rankrun {

// Moves the failures that the job got over, or that are of a run before, out of `last`. An error
// that it may have caught stays only if it came just before the end.
void SettleLastRun(ReadLog& log);
// Adds another file's part of the same run.
void AddFile(LogRun more, const std::string& name, LogRun& run);

}  // namespace rankrun
