#include "supervisor/model/stacks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "in_rank/agent_core/library_path.h"

namespace rankrun {

std::vector<Frame> ParseFrames(std::string_view text) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  constexpr std::string_view kIn = " in ";
  std::vector<Frame> frames;
  for (const std::string_view row : Split(text, '\n')) {
    if (row.starts_with("Stack (") && !frames.empty()) break;  // of a second signal
    const size_t line = row.rfind(kLine);
    if (!row.starts_with(kFile) || line == std::string_view::npos || line < kFile.size()) continue;
    const std::string_view rest = row.substr(line + kLine.size());
    const size_t in = rest.find(kIn);
    if (in == std::string_view::npos) continue;
    if (Contains(row, "/rankrun/warm_start.py\"")) break;
    if (Contains(row, "\"<rankrun ")) continue;
    frames.push_back({std::string(row.substr(kFile.size(), line - kFile.size())),
                      ToNumber<int>(rest.substr(0, rest.find_first_of(", "))).value_or(0),
                      std::string(rest.substr(in + kIn.size()))});
  }
  return frames;
}

std::string FormatPlace(std::string_view file, int line) {
  return fmt::format("{}:{}", file.substr(file.rfind('/') + 1), line);
}

std::string PlaceOf(const std::vector<Frame>& frames) {
  return frames.empty() ? "" : FormatPlace(InnermostOwn(frames).file, InnermostOwn(frames).line);
}

bool WaitsForLoader(const std::vector<Frame>& frames) {
  return std::ranges::any_of(frames, [](const Frame& frame) {
    return frame.file.ends_with("/torch/utils/data/dataloader.py") &&
           frame.function == "_try_get_data";
  });
}

bool LoaderIsAtWork(const std::vector<Frame>& frames) {
  const auto loop = std::ranges::find(frames, "_worker_loop", &Frame::function);
  return loop != frames.end() && loop != frames.begin() &&
         !std::prev(loop)->file.ends_with("/multiprocessing/queues.py");
}

std::string LibraryOf(std::string_view file) {
  const std::string name(file);
  const char* path = PathInLibrary(name.c_str());
  if (path == nullptr) return "";
  return *path == '\0' ? "Python" : std::string(path, std::strcspn(path, "/."));
}

const Frame& InnermostOwn(const std::vector<Frame>& frames) {
  const auto own = std::ranges::find_if(
      frames, [](const Frame& frame) { return LibraryOf(frame.file).empty(); });
  return own == frames.end() ? frames.at(0) : *own;
}

const Frame* LockWaitIn(const std::vector<Frame>& frames) {
  return frames.empty() || frames[0].lock.empty() ? nullptr : frames.data();
}

bool IsAtPdbPrompt(const std::vector<Frame>& frames) {
  return std::ranges::any_of(frames, [](const Frame& frame) {
    return frame.file.ends_with("/pdb.py") && frame.function == "interaction";
  });
}

// A debugger that has only started the job is further out than the job's own code.
bool IsInDebugger(const std::vector<Frame>& frames) {
  for (const Frame& frame : frames) {
    if (frame.file.ends_with("/pdb.py") || frame.file.ends_with("/bdb.py") ||
        Contains(frame.file, "/pydevd"))
      return true;
    if (LibraryOf(frame.file).empty() && !frame.file.starts_with('<')) break;
  }
  return false;
}

}  // namespace rankrun
