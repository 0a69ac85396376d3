#include "supervisor/report/shm_advice.h"

#include <algorithm>
#include <csignal>

#include "base/exit_codes.h"
#include "base/text.h"

namespace rankrun {
namespace {

constexpr Bytes kSmallShm = 128 * kMiB;
constexpr const char* kEnlarge =
    "give the container more (docker run --shm-size=8g, or a Memory emptyDir in Kubernetes)";

}  // namespace

std::optional<std::string> SmallShmWarning(const std::optional<ShmSpace>& space) {
  if (!space || space->size > kSmallShm) return std::nullopt;
  return fmt::format("/dev/shm has only {}, which DataLoader workers and NCCL soon fill; {}",
                     FormatSize(space->size), kEnlarge);
}

void ExplainBusError(const std::optional<ShmSpace>& tightest, event::RankExited& exited) {
  const std::string& traceback = exited.evidence.traceback;
  const bool is_bus_error =
      exited.status.shell_code() == ExitCodeForSignal(SIGBUS) || Contains(traceback, "Bus error");
  const bool names_shm = Contains(traceback, "No space left on device") &&
                         (Contains(traceback, "/torch_") || Contains(traceback, "/dev/shm") ||
                          Contains(traceback, "SemLock("));
  if (!tightest || (!is_bus_error && !names_shm)) return;
  const std::string space =
      fmt::format("{} free of {}", FormatSize(tightest->free), FormatSize(tightest->size));
  std::vector<Detail>& details = exited.evidence.details;
  if (names_shm || tightest->free <= std::min(tightest->size / 10, 1 * kGiB)) {
    // The segments of a process that fails are freed at once, perhaps before they were seen.
    const bool was_seen_full = tightest->free <= tightest->size / 10;
    details.push_back(
        {"why", "/dev/shm ran out of space: " +
                    (was_seen_full ? "it had " + space
                                   : fmt::format("the job needed more than it could give of its {}",
                                                 FormatSize(tightest->size)))});
    details.push_back(
        {"try", fmt::format("fewer loader workers or smaller batches, or {}", kEnlarge)});
  } else {
    details.push_back({"shm", "/dev/shm had " + space});
    details.push_back(
        {"try", "look for a mapped file that was truncated or replaced, or a disk error"});
  }
}

}  // namespace rankrun
