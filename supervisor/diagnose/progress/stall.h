#pragma once

// Tells who waits for whom from the ranks' counts of collectives.

#include "supervisor/model/progress.h"

namespace rankrun {

struct Stall {
  std::vector<HangSample> waiting;
  std::vector<HangSample> culprits;  // none if the ranks merely disagree
  std::vector<HangSample> others;

  Duration LongestWait() const;
  // Whether those that the ranks may be waiting for seem to evaluate, save or compile.
  bool IsForWork() const;
};

// Nothing if no rank waits. Unless `has_all_ranks`, only the counts can make a culprit.
std::optional<Stall> DiagnoseStall(const std::vector<HangSample>& samples, bool has_all_ranks);

// How long ranks must have waited before that is worth a notice.
Duration WaitWorthNotice(Duration least, Duration longest_gap, bool is_for_work);
// Of many nodes that have the same reason to ask all the others, the first is enough.
Duration TurnToAsk(int node_rank);

}  // namespace rankrun
