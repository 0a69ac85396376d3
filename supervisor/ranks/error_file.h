#pragma once

#include "base/result.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

// Where a rank may have left word of its failure. Any of them may be missing or garbage.
struct FailureFiles {
  std::string error_file;     // from PyTorch's @record
  std::string hidden_stderr;  // a log that the console did not show
  Instant attempt_started_at;
};

// Adds what the files say. It may wait for a disk for ever.
void ReadFailureFiles(const FailureFiles& files, FailureFacts& facts);

// Passes the root cause up to whoever gave the launcher itself a TORCHELASTIC_ERROR_FILE.
Status WriteErrorFile(const std::string& path, const Account& cause,
                      const std::string& rank_error_file);

}  // namespace rankrun
