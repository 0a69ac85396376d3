#pragma once

// Python stacks, and what they say of a rank.

#include "base/json_fields.h"

namespace rankrun {

struct Frame {
  std::string file;
  int line = 0;
  std::string function;
  std::string source;          // that line's text, for the innermost frame and the user's own
  std::string lock;            // the file that it waits to lock
  bool is_lock_stale = false;  // only its removal frees it, and it is older than the process

  auto operator<=>(const Frame&) const = default;
};
RANKRUN_FIELDS(Frame, file, line, function, source, lock, is_lock_stale)

enum class StackProblem {
  kNone,
  kNoAgent,
  kStopped,
  kInKernel,
  kClosedSocket,
  kExited,
  kNoAnswer,
  kNoFrames,
  kHasFinished,
  kInCollectives
};

struct PythonStack {
  int pid = 0;
  std::vector<Frame> frames;                      // of the main thread, innermost first
  StackProblem problem = StackProblem::kNoAgent;  // why there are none
};
RANKRUN_FIELDS(PythonStack, pid, frames, problem)

struct RankStack {
  int rank = 0;
  std::string host;
  int pid = 0;
  std::vector<Frame> frames;
  StackProblem problem = StackProblem::kNone;
  std::vector<PythonStack> loaders;  // those at work or frozen, while it waits for a batch
};
RANKRUN_FIELDS(RankStack, rank, host, pid, frames, problem, loaders)

// From faulthandler's dump of one thread or from a traceback, in the order of the text.
std::vector<Frame> ParseFrames(std::string_view text);
// "train.py:41"
std::string FormatPlace(std::string_view file, int line);
// That of the user's innermost frame. Empty if there are no frames.
std::string PlaceOf(const std::vector<Frame>& frames);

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

// The frame that waits for a lock file, if there is one.
const Frame* LockWaitIn(const std::vector<Frame>& frames);
// At its prompt, or in what was typed there.
bool IsAtPdbPrompt(const std::vector<Frame>& frames);
bool IsInDebugger(const std::vector<Frame>& frames);

}  // namespace rankrun
