#include "supervisor/report/gpu_messages.h"

#include <fmt/format.h>

#include "base/text.h"

namespace rankrun {
namespace {

constexpr int kCleanupAfterKill = 45;

const char* MeaningOf(int xid) {
  switch (xid) {
    case 13:
    case 31:
    case 43:
    case 68:
    case 109:
      return "a program faulted, often by a bad memory access in a kernel";
    case 48:
    case 94:
    case 95:
      return "its memory has an error that ECC cannot correct; the hardware is suspect";
    case 63:
    case 64:
      return "it is retiring bad memory; the hardware is suspect";
    case 74:
      return "an NVLink error; the hardware is suspect";
    case 79:
      return "it has fallen off the bus; the node needs attention";
    case 119:
    case 120:
      return "its firmware does not answer; the node needs attention";
    default:
      return "see NVIDIA's list of Xid errors";
  }
}

}  // namespace

std::optional<std::string> DescribeXid(int xid, int gpu, const std::string& host) {
  if (xid == kCleanupAfterKill) return std::nullopt;
  return fmt::format("Xid {} on GPU {} of {}: {}", xid, gpu, host, MeaningOf(xid));
}

std::string Describe(const VramUnenforced& unenforced) {
  using enum VramUnenforced::Reason;
  const std::string cannot = "--max-vram cannot be enforced: ";
  switch (unenforced.reason) {
    case kNoDriver:
      return cannot + unenforced.problem;
    case kNoAnswer:
      return cannot + "the NVIDIA driver does not answer";
    case kNeverAnswered:
      return cannot + "the NVIDIA driver has not answered";
    case kListingFails:
      return cannot + fmt::format("the driver does not list the processes of GPU {} ({})",
                                  unenforced.gpu, unenforced.problem);
    case kNoFigures:
      return cannot + "the driver gives no figures for single processes, as under WSL";
    case kUnknownSize:
      return cannot + "a percentage needs a whole GPU of known size; give a size instead";
    case kOtherPids:
      return cannot +
             "the driver lists GPU memory under none of the job's processes; it may give the "
             "host's pids (try --pid=host for the container), or charge it to an MPS server";
    case kUnlistedGrowth:
      return fmt::format(
          "--max-vram has no figure yet: the job has GPU {} open, and {} more is in use there "
          "under no listed process; that is a neighbour's, unless rankrun status shows no VRAM "
          "once the job trains",
          unenforced.gpu, FormatSize(unenforced.growth));
  }
  return {};
}

std::string DescribeBusyGpu(const GpuSample& gpu, Bytes used, const std::string& largest) {
  return fmt::format("GPU {} already has {} of {} in use, by {}", gpu.index, FormatSize(used),
                     FormatSize(gpu.total.value_or(0)),
                     gpu.users.empty() ? "a process that the driver does not list"
                                       : JoinSome({largest}, gpu.users.size()));
}

std::string Describe(const HeldGpuMemory& held, int minor,
                     const std::vector<std::string>& holders) {
  return fmt::format("pid {} is dead but still holds {} on GPU {}{}", held.pid,
                     held.used ? FormatSize(*held.used) : "memory", held.gpu,
                     holders.empty() ? ""
                                     : fmt::format("; /dev/nvidia{} is open in {}", minor,
                                                   JoinSome(holders, holders.size())));
}

std::string DescribeUnattributed(const std::map<int, Bytes>& by_gpu) {
  std::vector<std::string> parts;
  parts.reserve(by_gpu.size());
  for (const auto& [gpu, bytes] : by_gpu)
    parts.push_back(fmt::format("{} on GPU {}", FormatSize(bytes), gpu));
  return fmt::format(
      "more GPU memory is in use than at the start ({}), and the driver does not say whose it is",
      Join(parts, ", "));
}

}  // namespace rankrun
