#include "supervisor/sampling/stack_dumper.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/files.h"
#include "base/text.h"

namespace rankrun {

namespace {

constexpr size_t kLongestSource = 200;

StackProblem Prompt(StackRequest& request) {
  const std::string content = ReadFile(request.path, 64).value_or("");
  const std::vector<std::string_view> words =
      Words(std::string_view(content).substr(0, content.find('\n')));
  const pid_t pid = words.size() == 2 ? ToNumber<pid_t>(words[0]).value_or(0) : 0;
  const auto python =
      std::ranges::find(request.tree, pid, [](const Process& process) { return process.id.pid; });
  if (python == request.tree.end()) return StackProblem::kNoHook;
  if (python->state == 'T' || python->state == 't') return StackProblem::kStopped;
  // Any handled signal would end that wait.
  const std::string waits_in = ReadFile(ProcPath(pid, "wchan")).value_or("");
  if (Contains(waits_in, "sys_pause") || Contains(waits_in, "sigsuspend"))
    return StackProblem::kWaitsForSignal;
  // Otherwise the dump would go into whichever file has that descriptor now.
  if (!ReadLink(ProcPath(pid, fmt::format("fd/{}", words[1])))
           .value_or("")
           .ends_with(BaseName(request.path)))
    return StackProblem::kClosedFile;
  // To the main thread, which then reads only its own frames while it stands still.
  if (truncate(request.path.c_str(), static_cast<off_t>(content.find('\n') + 1)) != 0 ||
      !request.keeper.SignalMainThread(pid, SIGURG))
    return StackProblem::kExited;
  request.pid = pid;
  return StackProblem::kNone;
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

std::string ReadDump(const StackRequest& request) {
  const std::string content = ReadFile(request.path).value_or("");
  return content.substr(content.find('\n') + 1);
}

}  // namespace

std::vector<StackRequest> DumpStacks(std::vector<StackRequest> requests) {
  for (StackRequest& request : requests) request.problem = Prompt(request);
  const Instant give_up_at = Clock::now() + kTimeToDumpStacks;
  for (const StackRequest& request : requests) {
    while (request.pid != 0 && Clock::now() < give_up_at &&
           (IsHandling(request.pid) || !ReadDump(request).ends_with('\n')))
      std::this_thread::sleep_for(1ms);
  }
  for (StackRequest& request : requests) {
    if (request.pid == 0) continue;
    const std::string dump = ReadDump(request);
    request.written = std::ssize(dump);
    AddSource(request.frames = ParseFaulthandlerDump(dump));
    if (!request.frames.empty()) continue;
    const char state = ReadProcess(request.pid).value_or(Process()).state;
    request.problem = state == 'D'   ? StackProblem::kInKernel
                      : state == 'T' ? StackProblem::kStopped
                                     : StackProblem::kNoAnswer;
  }
  return requests;
}

void AddSource(std::vector<Frame>& frames) {
  if (frames.empty() || !frames[0].file.ends_with(".py")) return;
  const std::string text = ReadFile(frames[0].file).value_or("");
  const std::vector<std::string_view> lines = Split(text, '\n');
  if (frames[0].line < 1 || frames[0].line > std::ssize(lines)) return;
  frames[0].source = Trim(lines[frames[0].line - 1]).substr(0, kLongestSource);
}

}  // namespace rankrun
