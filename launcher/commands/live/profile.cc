#include <poll.h>
#include <unistd.h>

#include <csignal>

#include "base/console.h"
#include "base/files.h"
#include "base/text.h"
#include "launcher/commands/live/profile_view.h"
#include "launcher/commands/live/running_jobs.h"
#include "launcher/commands/subcommand.h"
#include "signals/inbox.h"
#include "supervisor/diagnose/progress/bottleneck.h"
#include "supervisor/report/report_json.h"

namespace rankrun {
namespace {

constexpr int kExitNoProfile = 1;

// Until the time is up, Ctrl-C comes or the job ends. Each question brings the samples since the
// last.
Result<JobProfile> Watch(const RunningJob& job, Duration length, bool with_stacks) {
  RANKRUN_ASSIGN(SignalInbox inbox, SignalInbox::Open({SIGINT}));
  const std::string question = with_stacks ? "profile stacks" : "profile";
  RANKRUN_TRY(AskJob(job, question, 10s));
  const Instant began = Clock::now();
  JobProfile profile{job.status};
  std::map<int, RankProfile> ranks;
  while (profile.watched < length) {
    pollfd interrupt{.fd = inbox.fd(), .events = POLLIN};
    const Duration pause = std::min<Duration>(length - profile.watched + 1ms, 1s);
    if (poll(&interrupt, 1, static_cast<int>(pause / 1ms)) > 0) length = 0s;
    const Result<Json> answer = AskJob(job, question, 10s);
    if (!answer) break;
    profile.watched = Clock::now() - began;
    for (const RankProfile& rank : Decoded<std::vector<RankProfile>>(*answer))
      ranks[rank.id.rank].Add(rank);
  }
  for (auto& [number, rank] : ranks)
    rank.lasted > 0s ? profile.ranks.push_back(std::move(rank))
                     : (void)profile.silent_ranks.insert(number);
  if (ranks.empty()) return Fail("no rank ran in that time; see rankrun status");
  if (profile.ranks.empty())
    return Fail(
        "no rank gave samples: it takes a Python that has imported PyTorch, does not keep the GIL, "
        "and was started without --no-python-hook; try rankrun stacks");
  profile.breakdown = BreakDown(profile.ranks);
  return profile;
}

Result<std::string> Profile(const Arguments& arguments, Duration length) {
  const std::optional<std::string> file = arguments.Last("speedscope");
  RANKRUN_ASSIGN(const RunningJob job, FindOneRunningJob(arguments.Operand()));
  if (job.status.state == "debugging") return Fail("the job is held for its debugger");
  if (isatty(STDERR_FILENO) == 1)
    PrintMessageNow(fmt::format("watching for {}; Ctrl-C ends that early", FormatDuration(length)));
  RANKRUN_ASSIGN(const JobProfile profile, Watch(job, length, file.has_value()));
  if (profile.job.silent_nodes > 0)
    PrintMessageNow(Counted(profile.job.silent_nodes, "node") + " did not answer");
  if (file) RANKRUN_TRY(WriteFileAtomically(*file, SpeedscopeJson(profile).Compact()));
  return arguments.Has("json") ? ProfileJson(profile).Pretty() : FormatProfile(profile);
}

Result<int> RunProfile(const Arguments& arguments) {
  const std::string seconds = arguments.Last("seconds").value_or("10");
  const Duration length = ParseDuration(seconds).value_or(0s);
  if (length < 1s || length > 1h)
    return Fail("--seconds: {} is not valid; use 1 to 3600", Quoted(seconds));
  if (const std::optional<std::string> file = arguments.Last("speedscope")) {
    if (file->ends_with(".py"))
      return Fail("--speedscope: {} is a script; name a JSON file", Quoted(*file));
    if (const Status usable = CheckReportPath(*file); !usable)
      return Fail("--speedscope: {}", usable.error().message);
  }
  const Result<std::string> text = Profile(arguments, length);
  if (!text) PrintMessageNow(text.error().message);
  return text ? Print(*text) : kExitNoProfile;
}

}  // namespace

Subcommand ProfileSubcommand() {
  return {
      "profile",
      "[FLAGS] [JOB]",
      "show where a running job's time goes",
      "Watches a running job, and splits its time into the loader, your own Python, the GPU, "
      "peers\n"
      "and saving. It shows the busiest lines, and one verdict with what to try. JOB is as for\n"
      "rankrun status, and can be left out if only one is running.",
      {{"seconds", "N", "Watch for this long (default 10)"},
       {"json", "", "Print JSON"},
       {"speedscope", "FILE", "Also write the stacks of this node's ranks, for speedscope"}},
      1,
      RunProfile};
}

}  // namespace rankrun
