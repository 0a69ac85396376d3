#pragma once

// Python stacks, and what they say of a rank. Pure.

#include <string>
#include <string_view>
#include <vector>

namespace rankrun {

struct Frame {
  std::string file;
  int line = 0;
  std::string function;
  std::string source;  // that line's text, for the innermost frame

  auto operator<=>(const Frame&) const = default;
};

enum class StackProblem {
  kNone,
  kNoHook,
  kStopped,
  kInKernel,
  kWaitsForSignal,
  kClosedFile,
  kExited,
  kNoAnswer,
  kDiskIsStuck
};

struct RankStack {
  int rank = 0;
  std::string host;
  int pid = 0;
  std::vector<Frame> frames;  // of the main thread, innermost first
  std::string problem;        // why there are none
};

// From faulthandler's dump of one thread.
std::vector<Frame> ParseFaulthandlerDump(std::string_view text);
// Whether it may be waiting for another rank or its GPU. In doubt, it is.
bool MayWaitForPeers(const std::vector<Frame>& frames);
}  // namespace rankrun
