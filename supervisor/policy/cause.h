#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/units.h"
#include "supervisor/policy/python_process.h"

namespace rankrun {

enum class CauseKind {
  kExit,
  kSignal,
  kOom,
  kRssBudget,
  kVramBudget,
  kNodeMemory,
  kInterrupted,
  kNodeLost,
  kHang,
  kStraggler,
  kNotResumed
};

// The name in reports.
std::string_view NameOf(CauseKind kind);
// Whether rankrun or the kernel ends a rank for its memory.
bool IsMemoryKill(CauseKind kind);

// One labelled line of the closing block.
struct Detail {
  std::string label;
  std::string text;

  bool operator==(const Detail&) const = default;
};

// Why an attempt ended.
struct Cause {
  CauseKind kind = CauseKind::kExit;
  int exit_code = 1;  // the launcher's, if the job ends on this
  std::optional<int> rank;
  std::optional<int> local_rank;
  std::string host;
  pid_t pid = 0;
  std::string what;  // completes "rank 2 ...", or "the job ..." if there is no rank
  std::optional<Duration> after;
  std::vector<Detail> details;
  std::string traceback;
  bool retry_is_futile = false;
  bool blames_peer = false;      // so it is probably a victim
  bool lost_connection = false;  // to a peer, in a group that had formed
  // Set if the command started `rank` by itself. `local_rank` is then the command's.
  std::optional<int> inner_local_rank;

  bool operator==(const Cause&) const = default;
};

Cause InterruptedBy(int signal, std::optional<Duration> after);

// Makes it a cause of that rank, if there is one.
Cause OfInnerRank(Cause cause, const std::optional<InnerRank>& inner);

}  // namespace rankrun
