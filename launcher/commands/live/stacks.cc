#include <algorithm>

#include "base/console.h"
#include "base/text.h"
#include "host/net/net.h"
#include "host/process/command.h"
#include "host/process/spawn.h"
#include "launcher/commands/live/running_jobs.h"
#include "launcher/commands/subcommand.h"
#include "supervisor/observe/stack_dumper.h"
#include "supervisor/report/stack_format.h"

namespace rankrun {
namespace {

constexpr int kExitNoStacks = 1;
constexpr int kMostSpied = 32;

// It also reads a Python that keeps the GIL, or has no agent. --nonblocking never stops it.
std::optional<std::vector<Frame>> AskPySpy(pid_t pid, const Environment& environment) {
  const Result<std::string> text = OutputOf(
      {"py-spy", "dump", "--json", "--nonblocking", "--pid", std::to_string(pid)}, environment, 5s);
  const Json threads = Json::Parse(text.value_or("")).value_or({});
  const auto main = std::ranges::find_if(threads.items(), [&](const Json& thread) {
    return thread["os_thread_id"] == Json(pid) || thread["thread_name"] == Json("MainThread") ||
           threads.items().size() == 1;
  });
  if (main == threads.items().end() || (*main)["frames"].items().empty()) return std::nullopt;
  std::vector<Frame> frames;
  for (const Json& frame : (*main)["frames"].items()) {
    frames.push_back({Decoded<std::string>(frame["filename"]), Decoded<int>(frame["line"]),
                      Decoded<std::string>(frame["name"])});
  }
  AddSource(frames, pid);
  return frames;
}

// For all ranks or none, so that equal stacks compare equal.
std::optional<std::vector<RankStack>> SpyOnAll(const RunningJob& job,
                                               const Environment& environment) {
  if (job.status.nodes > 1 || std::ssize(job.status.ranks) > kMostSpied) return std::nullopt;
  std::vector<RankStack> stacks;
  for (const Json& rank : job.status.ranks) {
    if (rank["state"] == Json("exited")) continue;
    const int pid = Decoded<int>(rank["pid"]);
    const std::optional<std::vector<Frame>> frames = AskPySpy(pid, environment);
    if (!frames || WaitsForLoader(*frames)) return std::nullopt;  // the job knows its workers
    stacks.push_back(
        {Decoded<int>(rank["rank"]), Decoded<std::string>(rank["host"]), pid, *frames});
  }
  return stacks;
}

Result<std::vector<RankStack>> StacksOf(const RunningJob& job, bool may_spy) {
  const Environment environment = CurrentEnvironment();
  may_spy &= job.shares_our_pids && FindProgram("py-spy", environment);
  if (auto spied = may_spy ? SpyOnAll(job, environment) : std::nullopt) return *spied;
  RANKRUN_ASSIGN(const Json answer, AskJob(job, "stacks", 10s));
  if (const int silent = Decoded<int>(answer["silent_nodes"]); silent > 0)
    PrintMessageNow(Counted(silent, "node") + " did not answer");
  auto stacks = Decoded<std::vector<RankStack>>(answer["stacks"]);
  for (RankStack& stack : stacks) {
    const bool is_here = stack.host == HostName();
    if (may_spy && is_here && stack.frames.empty())
      stack.frames = AskPySpy(stack.pid, environment).value_or(stack.frames);
  }
  return stacks;
}

// With its problem in words.
template <typename Stack>
Json PublicJsonOf(const Stack& stack) {
  Json json = Encode(stack);
  json.Set("problem", Describe(stack.problem));
  return json;
}

Json PublicJsonOf(const std::vector<RankStack>& stacks) {
  Json::Array ranks;
  for (const RankStack& stack : stacks) {
    Json::Array loaders;
    for (const PythonStack& loader : stack.loaders) loaders.push_back(PublicJsonOf(loader));
    ranks.emplace_back(PublicJsonOf(stack)).Set("loaders", std::move(loaders));
  }
  return Json::Object{{"version", 1}, {"stacks", std::move(ranks)}};
}

Result<std::string> Describe(const Arguments& arguments) {
  RANKRUN_ASSIGN(const RunningJob job, FindOneRunningJob(arguments.Operand()));
  RANKRUN_ASSIGN(const std::vector<RankStack> stacks, StacksOf(job, !arguments.Has("no-py-spy")));
  if (arguments.Has("json")) return PublicJsonOf(stacks).Pretty();
  if (stacks.empty()) return Fail("no rank is running; the job is {}", Printable(job.status.state));
  return fmt::format(
      "{}\n{}", Title(job.status),
      FormatStackGroups(stacks, arguments.Has("all") ? Libraries::kInFull : Libraries::kFolded));
}

Result<int> RunStacks(const Arguments& arguments) {
  const Result<std::string> text = Describe(arguments);
  if (!text) PrintMessageNow(text.error().message);
  return text ? Print(*text) : kExitNoStacks;
}

}  // namespace

Subcommand StacksSubcommand() {
  return {"stacks",
          "[FLAGS] [JOB]",
          "show where each rank's Python is",
          "Shows the stack of each rank's main thread. Ranks at the same place are grouped, and "
          "the odd one\n"
          "comes last. JOB is as for rankrun status, and can be left out if only one is running.",
          {{"all", "", "Also show every frame inside libraries", 'a'},
           {"json", "", "Print JSON"},
           {"no-py-spy", "", "Use only rankrun's own agent"}},
          1,
          RunStacks};
}

}  // namespace rankrun
