#pragma once

#include "base/fd.h"
#include "supervisor/model/last_words.h"

namespace rankrun {

// The end of what each keeper's processes have written to stderr, as the journal's library copies
// it.
class StderrRings {
 public:
  explicit StderrRings(int slots);

  // Their part of JOURNAL_VARIABLE. Empty if there are none.
  std::string Setting() const;
  StderrLines Read(int slot, Instant since) const;
  // Since the last call, of the keeper that has made the fewest but some.
  int64_t TakeSteps(int slots) const;

 private:
  Fd file_;
};

}  // namespace rankrun
