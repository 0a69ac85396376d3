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

  bool operator==(const Frame&) const = default;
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
// As a traceback does, with the innermost call last.
std::string FormatFrames(const std::vector<Frame>& frames, std::string_view indent);
std::string FormatStack(const RankStack& stack);
// Ranks with the same stack together, and the smallest group last, where it is seen.
std::string FormatStackGroups(const std::vector<RankStack>& stacks);

}  // namespace rankrun
