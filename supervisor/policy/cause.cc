#include "supervisor/policy/cause.h"

#include "base/exit_codes.h"
#include "signals/names.h"

namespace rankrun {

std::string_view NameOf(CauseKind kind) {
  switch (kind) {
    case CauseKind::kExit:
      return "exit";
    case CauseKind::kSignal:
      return "signal";
    case CauseKind::kOom:
      return "oom";
    case CauseKind::kRssBudget:
      return "rss_budget";
    case CauseKind::kVramBudget:
      return "vram_budget";
    case CauseKind::kNodeMemory:
      return "node_memory";
    case CauseKind::kInterrupted:
      return "interrupted";
    case CauseKind::kNodeLost:
      return "node_lost";
    case CauseKind::kHang:
      return "hang";
    case CauseKind::kStraggler:
      return "straggler";
    case CauseKind::kNotResumed:
      return "not_resumed";
  }
  return {};
}

bool IsMemoryKill(CauseKind kind) {
  return kind == CauseKind::kRssBudget || kind == CauseKind::kVramBudget ||
         kind == CauseKind::kNodeMemory || kind == CauseKind::kOom;
}

Cause InterruptedBy(int signal, std::optional<Duration> after) {
  return {.kind = CauseKind::kInterrupted,
          .exit_code = ExitCodeForSignal(signal),
          .what = "was stopped by " + SignalName(signal),
          .after = after};
}

Cause OfInnerRank(Cause cause, const std::optional<InnerRank>& inner) {
  if (!inner) return cause;
  cause.rank = inner->rank;
  cause.local_rank = 0;
  cause.inner_local_rank = inner->local_rank;
  cause.pid = inner->pid;
  return cause;
}

}  // namespace rankrun
