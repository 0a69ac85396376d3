#pragma once

// Tells who waits for whom from the ranks' unfinished collectives. docs/hangs.md has the rules.

#include "supervisor/model/cause.h"

namespace rankrun {

struct HangVerdict {
  Standstill standstill;
  std::optional<HangSample> culprit;
  bool is_proven = false;  // the wait can never end
  Duration shortest_wait = Duration::max();
  Duration idle_for = Duration::max();  // since any rank did what could end the wait

  bool has_waits() const { return !standstill.waiting.empty(); }
};

HangVerdict JudgeStandstill(const std::vector<HangSample>& samples);
Cause CauseOf(HangVerdict verdict, Standstill::End end);

}  // namespace rankrun
