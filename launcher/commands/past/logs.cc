#include <sys/stat.h>

#include <algorithm>
#include <deque>
#include <map>
#include <thread>

#include "base/console.h"
#include "base/files.h"
#include "base/json_fields.h"
#include "base/text.h"
#include "launcher/commands/live/running_jobs.h"
#include "launcher/commands/subcommand.h"
#include "supervisor/history/output_log.h"
#include "supervisor/history/past_runs.h"

namespace rankrun {

namespace {

constexpr int kExitNoOutput = 1;

struct Selection {
  std::optional<int> rank;
  std::optional<int> attempt;
};

// Reads the files of a job's nodes again and again, and gives each line once.
class OutputReader {
 public:
  explicit OutputReader(Selection wanted) : wanted_(wanted) {}

  Result<std::string> ReadNew(const PastRun& run) {
    std::deque<std::string> files;
    std::vector<PrintedLine> lines;
    for (const std::string& folder : run.Folders()) {
      const std::string path = folder + "/" + kOutputFile;
      Progress& progress = progress_[path];
      struct stat facts {};
      if (stat(path.c_str(), &facts) != 0) continue;
      const std::pair stamp(facts.st_ino, facts.st_size);
      if (std::exchange(progress.stamp, stamp) == stamp) continue;
      RANKRUN_ASSIGN(files.emplace_back(), ReadFile(path, 2 * kLargestOutput));
      if (const Status known = CheckOutputVersion(files.back()); !known)
        return Fail("cannot read {}: {}", path, known.error().message);
      for (PrintedLine line : ParsePrinted(files.back())) {
        if (line.number <= progress.number) continue;
        progress.number = line.number;
        // A node's own order holds, even if its clock is set back.
        line.milliseconds = progress.milliseconds =
            std::max(progress.milliseconds, line.milliseconds);
        ranks_.insert(line.rank);
        attempts_.insert(line.attempt);
        if (wanted_.rank.value_or(line.rank) == line.rank &&
            wanted_.attempt.value_or(line.attempt) == line.attempt)
          lines.push_back(line);
      }
    }
    std::ranges::stable_sort(
        lines, {}, [](const PrintedLine& one) { return std::pair(one.attempt, one.milliseconds); });
    return Format(lines);
  }

  // Why nothing was shown, if nothing was.
  std::optional<std::string> DescribeSilence() const {
    if (has_shown_) return std::nullopt;
    if (ranks_.empty())
      return "no output of this job was kept; it printed none, or ran under --no-journal";
    return fmt::format("nothing fits; there is output of rank {}, from attempt {}",
                       FormatRanges(ranks_, 8), FormatRanges(attempts_, 8));
  }

 private:
  struct Progress {
    std::pair<ino_t, off_t> stamp;
    int64_t number = 0;
    int64_t milliseconds = 0;
  };

  std::string Format(const std::vector<PrintedLine>& lines) {
    std::string text;
    for (const PrintedLine& line : lines) {
      has_shown_ = true;
      if (!wanted_.attempt && attempts_ != std::set{0} &&
          std::exchange(attempt_, line.attempt) != line.attempt)
        text += fmt::format("--- attempt {} ---\n", line.attempt);
      if (!wanted_.rank) text += fmt::format("[{}] ", line.rank);
      text += line.kind == PrintedLine::kGap ? "[... lines that were not kept ...]"
                                             : PlainText(line.text);
      text += '\n';
    }
    return text;
  }

  Selection wanted_;
  std::map<std::string, Progress> progress_;  // by path
  std::set<int> ranks_;
  std::set<int> attempts_;
  int attempt_ = -1;
  bool has_shown_ = false;
};

// Without a name it is the latest job to begin of those that run, or else the last to end.
Result<PastRun> ChooseRun(const Arguments& arguments) {
  const std::optional<std::string> wanted = arguments.Operand();
  Result<PastRun> run = FindPastRun(wanted.value_or("last"));
  if (!run) return Fail("{}. A job under --no-history keeps no output", run.error().message);
  const bool prefers_running = !wanted || (wanted == "last" && arguments.Has("follow"));
  for (const PastRun& other :
       prefers_running ? LoadPastRuns().value_or({}) : std::vector<PastRun>()) {
    if (other.is_running() && (!run->is_running() || other.started > run->started)) run = other;
  }
  if (!wanted || !run->IsNamed(*wanted))
    PrintMessageNow(fmt::format("job {}  {:.200}", run->id,
                                Printable(Decoded<std::string>(run->main().header["command"]))));
  if (!wanted && !run->is_running() && !FindRunningJobs({}).value_or({}).empty())
    PrintMessageNow("that is not your running job, which keeps no history");
  if (const auto newer = wanted == "last" ? DescribeNewerRun(*run) : std::nullopt)
    PrintMessageNow(*newer);
  return run;
}

Result<int> ShowOutput(const Arguments& arguments, Selection wanted) {
  RANKRUN_ASSIGN(PastRun run, ChooseRun(arguments));
  OutputReader reader(wanted);
  while (true) {
    RANKRUN_ASSIGN(const std::string text, reader.ReadNew(run));
    if (const int failed = Print(text)) return failed;
    if (!arguments.Has("follow") || !run.is_running()) break;
    std::this_thread::sleep_for(500ms);
    RANKRUN_ASSIGN(run, FindPastRun(run.id));
  }
  if (const std::optional<std::string> why = reader.DescribeSilence()) return Error{*why};
  return 0;
}

Result<int> RunLogs(const Arguments& arguments) {
  Selection wanted;
  for (const auto& [flag, number] :
       {std::pair("rank", &wanted.rank), {"attempt", &wanted.attempt}}) {
    const std::optional<std::string> text = arguments.Last(flag);
    if (text) *number = ToNumber<int>(Trim(*text));
    if (text && number->value_or(-1) < 0)
      return Fail("--{}: {} is not valid; use a number from 0", flag, Quoted(*text));
  }
  const Result<int> status = ShowOutput(arguments, wanted);
  if (!status) PrintMessageNow(status.error().message);
  return status.value_or(kExitNoOutput);
}

}  // namespace

Subcommand LogsSubcommand() {
  return {
      "logs",
      "[FLAGS] [JOB|last]",
      "show what a job's ranks have printed",
      "Shows what the ranks of a running or past job have printed, in all attempts. JOB is as for\n"
      "rankrun history. Without it, this is your newest running job, or else the last. Of long\n"
      "output, the start and the end are kept.",
      {{"follow", "", "Go on until the job ends", 'f'},
       {"rank", "N", "Only this rank"},
       {"attempt", "N", "Only this attempt; the first is 0"}},
      1,
      RunLogs};
}

}  // namespace rankrun
