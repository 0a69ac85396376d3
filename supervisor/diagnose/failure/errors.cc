#include "supervisor/diagnose/failure/errors.h"

#include <array>
#include <span>

#include "base/result.h"
#include "base/text.h"

namespace rankrun {

namespace {

// From gloo, NCCL and the store's client.
constexpr std::string_view kLostPeerPhrases[] = {
    "Connection closed by peer", "Connection reset by peer", "remote process exited",
    "ncclRemoteError",           "DistNetworkError",         "Gloo connectFullMesh failed"};

// From gloo, monitored_barrier, Work.wait, NCCL with TORCH_NCCL_BLOCKING_WAIT, and the store when
// NCCL's id does not come.
constexpr std::string_view kTimeoutPhrases[] = {"operation to complete",
                                                "failed to pass monitoredBarrier",
                                                "timed out in monitoredBarrier",
                                                "Operation timed out!",
                                                "caught collective operation timeout",
                                                "got error: wait timeout",
                                                "got error: Socket Timeout"};

std::string_view LastExceptionOf(std::string_view traceback) {
  return traceback.substr(Contains(traceback, "\n  File ") ? traceback.rfind("\n  File ") : 0);
}

// Only the last exception counts, and only if it is PyTorch's: a download can be reset too.
bool EndsWithAnyOf(std::string_view traceback, std::span<const std::string_view> phrases) {
  const std::string_view last = LastExceptionOf(traceback);
  return (Contains(last, "RuntimeError") || Contains(last, "torch.distributed.")) &&
         std::ranges::any_of(phrases, [&](std::string_view one) { return Contains(last, one); });
}

}  // namespace

bool IsCollectiveTimeout(std::string_view traceback) {
  return EndsWithAnyOf(traceback, kTimeoutPhrases) && !Contains(traceback, "in init_process_group");
}

bool IsLossOfPeer(std::string_view traceback) {
  return EndsWithAnyOf(traceback, kLostPeerPhrases) || IsCollectiveTimeout(traceback);
}

std::optional<UnreachablePeer> FindUnreachablePeer(std::string_view traceback) {
  const auto between = [&](std::string_view before, std::string_view ends) {
    const size_t at = traceback.rfind(before);
    const std::string_view rest =
        at == std::string_view::npos ? "" : traceback.substr(at + before.size());
    return std::string(rest.substr(0, std::min<size_t>(rest.find_first_of(ends), 64)));
  };
  if (Contains(traceback, "connectFullMesh")) {
    for (const char* before : {"remote=[", "connect ["}) {
      if (std::string address = between(before, "]"); !address.empty())
        return UnreachablePeer{std::move(address)};
    }
  }
  for (const char* before : {"onnect to ", "onnecting to "}) {
    std::string address = Contains(traceback, "NCCL") ? between(before, "< ") : "";
    if (Contains(traceback, before + address + "<"))
      return UnreachablePeer{std::move(address), true};
  }
  return std::nullopt;
}

bool IsFailureToMeet(std::string_view traceback) {
  const std::string last = ToLower(LastExceptionOf(traceback));
  return std::ranges::any_of(
      std::array{"distnetworkerror", "diststoreerror", "timed out", "socket timeout",
                 "wait timeout", "connectfullmesh", "connection "},
      [&](const char* phrase) { return Contains(last, phrase); });
}

bool LostWorkerMidBatch(std::string_view traceback) {
  const std::string_view error = Split(traceback, '\n').back();
  return Contains(traceback, ", in _try_get_data\n") &&
         Contains(traceback, ", in rebuild_storage_fd\n") &&
         (error.starts_with("Connection") || error.starts_with("EOFError") ||
          error.starts_with("BrokenPipeError") || error.starts_with("FileNotFoundError"));
}

// PyTorch writes "DataLoader worker (pid 7) is killed" or "DataLoader worker (pid(s) 7, 8) exited".
bool NamesWorker(std::string_view traceback, int64_t pid) {
  return std::ranges::any_of(Split(traceback, '\n'), [&](std::string_view line) {
    return Contains(line, "DataLoader worker (pid") &&
           (Contains(line, fmt::format(" {})", pid)) || Contains(line, fmt::format(" {},", pid)));
  });
}

}  // namespace rankrun
