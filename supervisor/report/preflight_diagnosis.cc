#include "supervisor/report/preflight_diagnosis.h"

#include <algorithm>

#include "base/text.h"

namespace rankrun {

event::KillRequested BlameForSlowPreflight(const std::map<int, Evidence>& notes, Duration timeout) {
  const auto waits = [](const auto& entry) { return entry.second.waited_for_peers; };
  const auto& blamed = *std::ranges::min_element(notes, {}, waits);
  Cause cause{.kind = CauseKind::kHang,
              .local_rank = blamed.first,
              .what = fmt::format("was still running at the limit of {} (--preflight-timeout)",
                                  FormatDuration(timeout)),
              .traceback = blamed.second.traceback,
              .blames_peer = waits(blamed)};
  if (cause.blames_peer) {
    cause.details.push_back({"try",
                             "if no rank is stuck by itself, check the network between the nodes, "
                             "with NCCL_DEBUG=INFO"});
  }
  return {std::move(cause)};
}

}  // namespace rankrun
