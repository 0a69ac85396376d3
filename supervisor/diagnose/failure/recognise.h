#pragma once

// What the text of a rank's errors says, by the table of known failures.

#include "supervisor/model/failure.h"
#include "supervisor/model/last_words.h"

namespace rankrun {

struct Recognition {
  const KnownFailure* row = nullptr;
  std::string line;  // that the row fits

  bool Is(std::string_view name) const { return row != nullptr && row->name == name; }
  bool Has(KnownFailure::Role role) const { return row != nullptr && row->role == role; }
  // Only that another rank went away, or did not come.
  bool is_victim() const { return row != nullptr && row->of == FailureClass::kVictim; }
  bool is_timeout() const { return Has(KnownFailure::Role::kTimeout); }
  bool is_gpu_fault() const { return Has(KnownFailure::Role::kGpuFault); }
};

// By its last exception, or without one by its last words. A fault of its GPU counts in either.
Recognition Recognise(const FailureFacts& facts);
Recognition Recognise(std::string_view traceback);
// Sets the last words and the last lines, from all that the rank has written before `end`.
void AddLastWords(const StderrLines& lines, Instant end, FailureFacts& facts);
// Its exception's message, or native code's, in one line. Empty if there is neither.
std::string ErrorOf(const FailureFacts& facts);
// The line without the labels in front, and without its middle if it is long.
std::string GistOf(std::string_view line);

std::optional<UnreachablePeer> FindUnreachablePeer(std::string_view traceback);
bool NamesWorker(std::string_view traceback, int64_t pid);

}  // namespace rankrun
