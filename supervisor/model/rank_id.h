#pragma once

#include <sys/types.h>

#include "base/json_fields.h"

namespace rankrun {

// Names a rank, whoever started it.
struct RankId {
  int rank = 0;
  int local_rank = 0;
  int slot = 0;  // the keeper that it is under
  int row = 0;   // in its node's table. It is the slot for a rank that rankrun has started
  int node = 0;
  std::string host;
  pid_t pid = 0;
  bool is_command = false;  // all that `rankrun exec` has started, which has no rank of its own

  // Whether it is all that is under its keeper, and not one of the ranks that a command has
  // started.
  bool is_tree() const { return row == slot; }
  bool operator==(const RankId&) const = default;
};
RANKRUN_FIELDS(RankId, rank, local_rank, slot, row, node, host, pid, is_command)

}  // namespace rankrun
