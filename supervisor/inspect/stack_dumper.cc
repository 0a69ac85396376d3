#include "supervisor/inspect/stack_dumper.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/background.h"
#include "base/files.h"
#include "base/text.h"
#include "host/net.h"

namespace rankrun {
namespace {

constexpr Duration kTimeToDump = 2s;
constexpr size_t kLongestSource = 200;

struct Request {
  int local_rank = 0;
  RankStack stack;
  std::string path;
  std::vector<Process> tree;
  size_t header = 0;  // not 0 once the signal is sent
  std::string dump;
};

// Returns why not.
std::string Prompt(Request& request) {
  const std::string content = ReadFile(request.path, 64).value_or("");
  const std::vector<std::string_view> words =
      Words(std::string_view(content).substr(0, content.find('\n')));
  const pid_t pid = words.size() == 2 ? ToNumber<pid_t>(words[0]).value_or(0) : 0;
  const auto python =
      std::ranges::find(request.tree, pid, [](const Process& process) { return process.id.pid; });
  if (python == request.tree.end()) return "it runs no Python with rankrun's hook";
  if (python->state == 'T' || python->state == 't') return kStopped;
  // Any handled signal would end that wait.
  const std::string waits_in = ReadFile(ProcPath(pid, "wchan")).value_or("");
  if (Contains(waits_in, "sys_pause") || Contains(waits_in, "sigsuspend"))
    return "it waits for a signal";
  // Otherwise the dump would go into whichever file has that descriptor now.
  if (!ReadLink(ProcPath(pid, fmt::format("fd/{}", words[1])))
           .value_or("")
           .ends_with(BaseName(request.path))) {
    return "it has closed the hook's file";
  }
  const size_t header = content.find('\n') + 1;
  // To the main thread, which then reads only its own frames while it stands still.
  if (truncate(request.path.c_str(), static_cast<off_t>(header)) != 0 ||
      !SignalMainThread(python->id, SIGURG)) {
    return "it has just exited";
  }
  request.header = header;
  request.stack.pid = pid;
  return {};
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

std::vector<Request> Collect(std::vector<Request> requests) {
  for (Request& request : requests) request.stack.problem = Prompt(request);
  const Instant give_up_at = Clock::now() + kTimeToDump;
  for (Request& request : requests) {
    while (request.header > 0 && Clock::now() < give_up_at) {
      const bool was_handling = IsHandling(request.stack.pid);
      const std::string content = ReadFile(request.path).value_or("");
      request.dump = content.substr(std::min(request.header, content.size()));
      if (!was_handling && request.dump.ends_with('\n')) break;
      std::this_thread::sleep_for(1ms);
    }
  }
  for (Request& request : requests) {
    if (request.header == 0) continue;
    const std::string content = ReadFile(request.path).value_or("");
    request.dump = content.substr(std::min(request.header, content.size()));
    AddSource(request.stack.frames = ParseFaulthandlerDump(request.dump));
    if (!request.stack.frames.empty()) continue;
    const char state = ReadProcess(request.stack.pid).value_or(Process()).state;
    request.stack.problem = state == 'D'   ? kStuckInKernel
                            : state == 'T' ? kStopped
                                           : "it does not answer";
  }
  return requests;
}

}  // namespace

void AddSource(std::vector<Frame>& frames) {
  if (frames.empty() || !frames[0].file.ends_with(".py")) return;
  const std::string text = ReadFile(frames[0].file).value_or("");
  const std::vector<std::string_view> lines = Split(text, '\n');
  if (frames[0].line < 1 || frames[0].line > std::ssize(lines)) return;
  frames[0].source = Trim(lines[frames[0].line - 1]).substr(0, kLongestSource);
}

void StackDumper::Dump(Then then) {
  waiting_.push_back(std::move(then));
  if (waiting_.size() > 1) return;
  std::vector<Request> requests;
  for (int rank = 0; job_.has_ranks_running() && rank < std::ssize(job_.attempt()->ranks());
       ++rank) {
    const RankHistory& history = job_.attempt()->ranks()[rank];
    if (!history.running()) continue;
    requests.push_back(
        {rank,
         {job_.seat().first_rank + rank, HostName(), history.pid, {}, "its files do not answer"},
         stack_file_of_(rank),
         keepers_.ProcessesOf(rank)});
  }
  monitor_.BeginStackDump();
  background_.Run<std::vector<Request>>(
      2 * kTimeToDump, [requests] { return Collect(requests); },
      [this, requests](const std::optional<std::vector<Request>>& answered) {
        std::vector<RankStack> stacks;
        std::map<int, Bytes> written;
        for (const Request& request : answered ? *answered : requests) {
          stacks.push_back(request.stack);
          written[request.local_rank] = std::ssize(request.dump);
        }
        monitor_.EndStackDump(written);
        for (const Then& one : std::exchange(waiting_, {})) one(stacks);
      });
}

}  // namespace rankrun
