#include <csignal>

#include "base/console.h"
#include "base/text.h"
#include "launcher/commands/live/running_jobs.h"
#include "launcher/commands/subcommand.h"

namespace rankrun {

namespace {

constexpr int kExitNotOrdered = 1;

Result<std::string> GiveOrder(const std::string& verb, const Arguments& arguments) {
  RANKRUN_ASSIGN(const RunningJob job, FindOneRunningJob(arguments.Operand()));
  const bool is_immediate = arguments.Has("now");
  RANKRUN_ASSIGN(const Json answer, AskJob(job, verb + (is_immediate ? " now" : ""), 10s));
  if (const auto refusal = answer["refusal"].text()) return Error{Printable(*refusal)};
  return fmt::format("job {} ({}) {}\n", Printable(job.status.id), Printable(job.status.command),
                     Printable(Decoded<std::string>(answer["plan"])));
}

Result<int> RunOrder(const std::string& verb, const Arguments& arguments) {
  const Result<std::string> text = GiveOrder(verb, arguments);
  if (!text) PrintMessageNow(text.error().message);
  return text ? Print(*text) : kExitNotOrdered;
}

}  // namespace

Subcommand RestartSubcommand() {
  return {"restart",
          "[FLAGS] [JOB]",
          "restart a job's ranks after its next save",
          "Restarts the ranks of a running job, on all its nodes, just after its next save. They "
          "run your\n"
          "code as it is by then, and no restart is spent. JOB is as for rankrun status, and can "
          "be left\n"
          "out if only one is running.",
          {{"now", "", "Do not wait for the next save"}},
          1,
          [](const Arguments& arguments) { return RunOrder("restart", arguments); }};
}

Subcommand StopSubcommand() {
  return {
      "stop",
      "[FLAGS] [JOB]",
      "end a job after its next save",
      "Ends a running job, on all its nodes, just after its next save. Its ranks get SIGTERM, and "
      "its\n"
      "status is 143. JOB is as for rankrun status, and can be left out if only one is running.",
      {{"now", "", "Do not wait for the next save"}},
      1,
      [](const Arguments& arguments) { return RunOrder("stop", arguments); }};
}

}  // namespace rankrun
