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
  std::string source;  // that line's text, for the innermost frame and the user's own

  auto operator<=>(const Frame&) const = default;
};

enum class StackProblem { kNone, kNoHook, kStopped, kInKernel, kClosedSocket, kExited, kNoAnswer };

struct LoaderStack {
  int pid = 0;
  std::vector<Frame> frames;
  std::string problem;  // why there are none
};

struct RankStack {
  int rank = 0;
  std::string host;
  int pid = 0;
  std::vector<Frame> frames;         // of the main thread, innermost first
  std::string problem;               // why there are none
  std::vector<LoaderStack> loaders;  // those at work or frozen, while it waits for a batch
};

template <typename Sample>
std::vector<RankStack> StacksOf(const std::vector<Sample>& samples) {
  std::vector<RankStack> stacks;
  stacks.reserve(samples.size());
  for (const Sample& sample : samples) stacks.push_back(sample.stack);
  return stacks;
}

// From faulthandler's dump of one thread or from a traceback, in the order of the text.
std::vector<Frame> ParseFrames(std::string_view text);
// "train.py:41"
std::string FormatPlace(std::string_view file, int line);
// Whether it may be waiting for another rank or its GPU. In doubt, it is.
bool MayWaitForPeers(const std::vector<Frame>& frames);
// Whether it asks if a collective is done, which it does with the GIL held.
bool PollsPeers(const std::vector<Frame>& frames);
// Whether it waits for a DataLoader's workers.
bool WaitsForLoader(const std::vector<Frame>& frames);
// Whether a DataLoader's worker has a batch to make.
bool LoaderIsAtWork(const std::vector<Frame>& frames);
// The installed package that the file is of, or "Python" for its own. Empty for the user's code.
std::string LibraryOf(std::string_view file);

// The innermost frame of the user's, or else the innermost. There must be one.
const Frame& InnermostOwn(const std::vector<Frame>& frames);
inline bool IsFrozen(StackProblem problem) {
  return problem == StackProblem::kStopped || problem == StackProblem::kInKernel;
}

bool IsInDebugger(const std::vector<Frame>& frames);

}  // namespace rankrun
