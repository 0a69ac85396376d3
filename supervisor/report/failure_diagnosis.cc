#include "supervisor/report/failure_diagnosis.h"

#include <algorithm>

#include "base/result.h"
#include "base/text.h"
#include "supervisor/policy/traceback.h"
#include "supervisor/report/stack_format.h"

namespace rankrun {

namespace {

// The user's innermost frame, or else the innermost.
std::string PlaceOf(const std::vector<Frame>& frames) {
  const auto own = std::ranges::find_if(
      frames, [](const Frame& frame) { return LibraryOf(frame.file).empty(); });
  const Frame& frame = own != frames.end() ? *own : frames.at(0);
  return fmt::format("{}:{} in {}{}", frame.file, frame.line, frame.function,
                     frame.source.empty() ? "" : ": " + frame.source);
}

}  // namespace

Cause DescribeStuckExit(const RankStack& stack, const PythonFailure& failure, Duration grace,
                        bool ends) {
  const bool joins_threads = std::ranges::any_of(stack.frames, [](const Frame& frame) {
    return frame.function == "_shutdown" && frame.file.ends_with("/threading.py");
  });
  Cause cause{.rank = stack.rank,
              .host = stack.host,
              .pid = stack.pid,
              .what = ends ? "raised an exception, and could not finish exiting,"
                           : "has raised an exception, and has not finished exiting"};
  if (joins_threads) {
    cause.details.push_back({"stuck",
                             "it waits for a thread that is no daemon; stop that thread, or start "
                             "it with daemon=True"});
  } else if (!stack.frames.empty()) {
    cause.details.push_back({"stuck", "in an exit handler, at " + PlaceOf(stack.frames)});
  }
  if (ends) {
    cause.traceback = failure.traceback;
  } else {
    cause.details.push_back({"error", ErrorLineOf(failure.traceback)});
    cause.details.push_back(
        {"next",
         fmt::format("the attempt ends once it has done no work for {} (--shutdown-timeout)",
                     FormatDuration(grace))});
  }
  return cause;
}

std::vector<Detail> Describe(const FailedWrite& write) {
  using enum FailedWrite::Error;
  const std::string system =
      write.path.empty() ? "a file system" : "the file system at " + write.mount;
  const std::string space =
      write.path.empty()
          ? ""
          : fmt::format(" ({} free of {})", FormatSize(write.free), FormatSize(write.size));
  const std::string file = write.path.empty() ? "a file" : write.path;
  if (write.error == kQuota)
    return {{"why", fmt::format("the disk quota on {} is used up, so {} could not be written",
                                system, file)},
            {"try", "see quota -s, and remove old checkpoints or save elsewhere"}};
  const bool looks_full = !write.path.empty() && (write.free < kMiB || write.has_no_inodes);
  const std::string state = write.has_no_inodes ? "is full, having no inodes left"
                            : looks_full        ? "is full" + space
                                                : "ran out of space";
  if (looks_full || write.error == kFull)
    return {{"why", fmt::format("{} {}, so {} could not be written", system, state, file)},
            {"try", "remove old checkpoints, or save elsewhere"}};
  if (write.path.empty()) return {};
  return {{"why", fmt::format("writing {} failed, and PyTorch does not say why; {} has room now{}",
                              file, system, space)},
          {"try",
           "look for a disk quota (quota -s), a size limit (ulimit -f), or a disk that was full "
           "for a moment"}};
}

void AddCrashedLoader(const CrashedLoader& loader, const std::vector<Frame>& frames,
                      Evidence& evidence) {
  const std::string_view headline = Split(loader.dump, '\n').front();
  const std::string fault(headline.substr(std::min(headline.find(": ") + 2, headline.size())));
  evidence.details.push_back(
      {"worker",
       fmt::format("loader worker {} (pid {}) crashed with {}{}", loader.index, loader.pid,
                   Quoted(fault), frames.empty() ? "" : " at " + PlaceOf(frames))});
  if (frames.empty()) return;
  evidence.traceback = fmt::format("Stack of the worker (most recent call last):\n{}\n{}",
                                   FormatFrames(frames, "  "), evidence.traceback);
}

}  // namespace rankrun
