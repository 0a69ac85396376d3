#include <poll.h>
#include <unistd.h>

#include <csignal>

#include "base/console.h"
#include "base/text.h"
#include "host/environment.h"
#include "launcher/commands/live/running_jobs.h"
#include "launcher/commands/live/status_view.h"
#include "launcher/commands/subcommand.h"
#include "signals/inbox.h"

namespace rankrun {
namespace {

constexpr int kStatusVersion = 1;
constexpr int kExitNoSuchJob = 1;
constexpr int kRefreshMs = 1000;

Screen MeasureScreen(bool is_live) {
  const Environment environment = CurrentEnvironment();
  Screen screen{.has_sparklines = is_live};
  for (const char* name : {"LANG", "LC_CTYPE", "LC_ALL"}) {
    if (const auto locale = LookupNonEmpty(environment, name))
      screen.has_unicode = Contains(ToLower(*locale), "utf");
  }
  if (isatty(STDOUT_FILENO) != 1) return screen;
  screen.has_colour =
      !LookupNonEmpty(environment, "NO_COLOR") && Lookup(environment, "TERM") != "dumb";
  if (const std::optional<TerminalSize> size = MeasureTerminal(Stream::kStdout)) {
    screen.columns = size->columns;
    screen.rows = is_live ? size->rows : 0;
  }
  return screen;
}

std::string Render(const std::vector<RunningJob>& found, const Arguments& arguments) {
  std::vector<JobStatus> jobs;
  jobs.reserve(found.size());
  for (const RunningJob& job : found) jobs.push_back(job.status);
  const bool is_live = arguments.Has("watch");
  if (arguments.Has("json")) {
    const Json json = Json::Object{{"version", kStatusVersion}, {"jobs", Encode(jobs)}};
    return is_live ? json.Compact() + "\n" : json.Pretty();
  }
  const Screen screen = MeasureScreen(is_live);
  const std::vector<std::string> lines = FormatStatus(jobs, screen);
  if (screen.rows == 0) return Join(lines, "\n") + (is_live ? "\n\n" : "\n");
  return "\x1b[H\x1b[J" + Join(lines, "\n");
}

// Until it is interrupted, or the job that it was given ends.
Result<int> ShowLive(const std::optional<std::string>& wanted, const Arguments& arguments) {
  RANKRUN_ASSIGN(SignalInbox inbox,
                 SignalInbox::Open({SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH}));
  const bool takes_screen = MeasureScreen(true).rows > 0 && !arguments.Has("json");
  if (takes_screen) Print("\x1b[?1049h");
  Result<std::vector<RunningJob>> jobs = FindRunningJobs(wanted);
  for (; jobs && Print(Render(*jobs, arguments)) == 0; jobs = FindRunningJobs(wanted)) {
    pollfd signals{.fd = inbox.fd(), .events = POLLIN};
    poll(&signals, 1, kRefreshMs);
    const std::optional<ReceivedSignal> signal = inbox.Take();
    if (signal && signal->number != SIGWINCH) break;
  }
  if (takes_screen) Print("\x1b[?1049l");
  if (!jobs) PrintMessageNow("the job has ended");
  return 0;
}

Result<int> RunStatus(const Arguments& arguments) {
  const Result<std::vector<RunningJob>> jobs = FindRunningJobs(arguments.Operand());
  if (!jobs) {
    PrintMessageNow(jobs.error().message);
    return kExitNoSuchJob;
  }
  return arguments.Has("watch") ? ShowLive(arguments.Operand(), arguments)
                                : Print(Render(*jobs, arguments));
}

}  // namespace

Subcommand StatusSubcommand() {
  return {
      "status",
      "[FLAGS] [JOB]",
      "show your running jobs, rank by rank",
      "Shows each rank of your running jobs. JOB is the id from here or from rankrun history, a\n"
      "launcher's pid, the start of a run id, or a part of the command. LIMIT is the time until "
      "memory\n"
      "runs out, QUIET the time since the last output, and LOADER the share spent waiting for "
      "data.",
      {{"watch", "", "Keep it up to date, with the last minute of RAM; Ctrl-C ends it", 'w'},
       {"json", "", "Print JSON; with --watch, one line a second"}},
      1,
      RunStatus};
}

}  // namespace rankrun
