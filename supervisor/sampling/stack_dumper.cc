#include "supervisor/sampling/stack_dumper.h"

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/files.h"
#include "base/text.h"
#include "host/kernel_features.h"

namespace rankrun {

namespace {

constexpr size_t kLongestSource = 200;

StackProblem Prompt(const StackRequest& request) {
  const auto& [id, fd, inode] = request.contact;
  const std::optional<Process> python = ReadProcess(id.pid);
  if (!python || python->id != id) return StackProblem::kExited;
  if (python->state == 'T' || python->state == 't') return StackProblem::kStopped;
  // Any handled signal would end that wait.
  const std::string waits_in = ReadFile(ProcPath(id.pid, "wchan")).value_or("");
  if (Contains(waits_in, "sys_pause") || Contains(waits_in, "sigsuspend"))
    return StackProblem::kWaitsForSignal;
  // Otherwise the dump would go into whichever file has that descriptor now.
  if (ReadLink(ProcPath(id.pid, fmt::format("fd/{}", fd))).value_or("") !=
      fmt::format("socket:[{}]", inode))
    return StackProblem::kClosedSocket;
  // To the main thread, which then reads only its own frames while it stands still.
  return request.keeper.SignalMainThread(id.pid, SIGURG) ? StackProblem::kNone
                                                         : StackProblem::kExited;
}

// A dump has no end mark, but is whole once the signal, which is blocked meanwhile, is neither
// blocked nor pending.
bool IsHandling(pid_t pid) {
  const std::string status = ReadFile(ProcPath(pid, "status")).value_or("");
  return std::ranges::any_of(Split(status, '\n'), [](std::string_view line) {
    if (!line.starts_with("SigPnd:") && !line.starts_with("SigBlk:")) return false;
    return (ToNumber<uint64_t>(Trim(line.substr(7)), 16).value_or(0) >> (SIGURG - 1) & 1) != 0;
  });
}

}  // namespace

std::vector<StackRequest> PromptForStacks(std::vector<StackRequest> requests) {
  for (StackRequest& request : requests) request.problem = Prompt(request);
  // A kernel that shows no handlers shows no pending signals either.
  if (!KernelShowsSignalHandlers()) std::this_thread::sleep_for(200ms);
  const Instant give_up_at = Clock::now() + kTimeToDumpStacks;
  for (StackRequest& request : requests) {
    const pid_t pid = request.contact.id.pid;
    if (request.problem != StackProblem::kNone) continue;
    while (IsHandling(pid) && Clock::now() < give_up_at) std::this_thread::sleep_for(1ms);
    const char state = ReadProcess(pid).value_or(Process()).state;
    // This stands only if nothing was written.
    request.problem = state == 'D'   ? StackProblem::kInKernel
                      : state == 'T' ? StackProblem::kStopped
                                     : StackProblem::kNoAnswer;
  }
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
