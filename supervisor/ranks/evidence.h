#pragma once

#include <string>

#include "supervisor/policy/events.h"

namespace rankrun {

// Where a rank may have left word of its failure. Any of them may be missing or garbage.
struct EvidenceFiles {
  std::string error_file;     // from PyTorch's @record
  std::string hidden_stderr;  // a log that the console did not show
};

// Adds what the files say to the event's evidence.
void GatherEvidence(const EvidenceFiles& files, event::RankExited& exited);

// What a rank that still runs has written to its error file.
Evidence ReadErrorEvidence(const std::string& error_file);

// Passes the root cause up to whoever gave the launcher itself a TORCHELASTIC_ERROR_FILE.
Status WriteErrorFile(const std::string& path, const Cause& cause, const std::string& message,
                      const std::string& rank_error_file);

}  // namespace rankrun
