#include "supervisor/watch/xid.h"

#include <fmt/format.h>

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

}  // namespace rankrun
