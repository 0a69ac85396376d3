#include "supervisor/observe/stack_dumper.h"

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/files.h"
#include "base/text.h"
#include "host/kernel_features.h"

namespace rankrun {

namespace {

constexpr size_t kLongestSource = 200;

StackProblem ProblemOf(const StackRequest& request) {
  const auto& [id, fd, inode] = request.contact;
  const std::optional<Process> python = ReadProcess(id.pid);
  if (!python || python->id != id) return StackProblem::kExited;
  if (python->state == 'T' || python->state == 't') return StackProblem::kStopped;
  if (python->state == 'D') return StackProblem::kInKernel;
  if (request.has_answered) return StackProblem::kNone;
  // A dump would go into whichever file has that descriptor now.
  return ReadLink(ProcPath(id.pid, fmt::format("fd/{}", fd))).value_or("") ==
                 fmt::format("socket:[{}]", inode)
             ? StackProblem::kNoAnswer
             : StackProblem::kClosedSocket;
}

bool IsPending(pid_t pid) {
  const std::string status = ReadFile(ProcPath(pid, "status")).value_or("");
  return std::ranges::any_of(Split(status, '\n'), [](std::string_view line) {
    return line.starts_with("SigPnd:") &&
           (ToNumber<uint64_t>(Trim(line.substr(7)), 16).value_or(0) >> (SIGURG - 1) & 1) != 0;
  });
}

// A dump has no end mark. It is whole once the signal has been taken, and the thread has then
// slept, though not for room in the socket, or has run for far longer than a dump takes.
class DumpInProgress {
 public:
  explicit DumpInProgress(pid_t pid) : pid_(pid) {}

  bool IsWhole() {
    if (is_whole_ || IsPending(pid_)) return is_whole_;
    const std::string stat =
        ReadFile(ProcPath(pid_, fmt::format("task/{}/stat", pid_))).value_or("");
    const std::vector<std::string_view> fields =
        Words(std::string_view(stat).substr(stat.rfind(')') + 1));
    if (fields.size() < 13) return is_whole_ = true;
    const int64_t ticks =
        ToNumber<int64_t>(fields[11]).value_or(0) + ToNumber<int64_t>(fields[12]).value_or(0);
    if (!ticks_then_) ticks_then_ = ticks;
    const bool waits_for_room =
        Contains(ReadFile(ProcPath(pid_, "wchan")).value_or(""), "sock_alloc_send");
    return is_whole_ = ticks - *ticks_then_ > 2 ||
                       (fields[0] != "R" && fields[0] != "D" && !waits_for_room);
  }

 private:
  pid_t pid_;
  std::optional<int64_t> ticks_then_;
  bool is_whole_ = false;
};

}  // namespace

std::vector<StackRequest> FindStackProblems(std::vector<StackRequest> requests) {
  std::vector<DumpInProgress> dumps;
  for (StackRequest& request : requests) {
    const pid_t pid = request.contact.id.pid;
    request.problem = ProblemOf(request);
    // To the main thread, which then reads only its own frames while it stands still.
    if (request.is_signalled && request.problem == StackProblem::kNoAnswer &&
        request.keeper.SignalMainThread(pid, SIGURG))
      dumps.emplace_back(pid);
  }
  // A kernel that shows no handlers shows no pending signals either.
  if (!dumps.empty() && !KernelShowsSignalHandlers()) std::this_thread::sleep_for(200ms);
  const Instant give_up_at = Clock::now() + kTimeToDumpStacks;
  while (std::ranges::count_if(dumps, &DumpInProgress::IsWhole) < std::ssize(dumps) &&
         Clock::now() < give_up_at)
    std::this_thread::sleep_for(2ms);
  return requests;
}

void AddSource(std::vector<Frame>& frames, pid_t pid) {
  for (Frame& frame : frames) {
    if (!frame.file.ends_with(".py") || (&frame != frames.data() && !LibraryOf(frame.file).empty()))
      continue;
    const std::string text =
        ReadFile(frame.file.starts_with('/') ? frame.file : ProcPath(pid, "cwd/" + frame.file))
            .value_or("");
    const std::vector<std::string_view> lines = Split(text, '\n');
    if (frame.line >= 1 && frame.line <= std::ssize(lines))
      frame.source = Trim(lines[frame.line - 1]).substr(0, kLongestSource);
  }
}

}  // namespace rankrun
