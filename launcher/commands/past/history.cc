#include <algorithm>
#include <ctime>
#include <set>

#include "base/console.h"
#include "base/json_fields.h"
#include "base/text.h"
#include "launcher/commands/layout.h"
#include "launcher/commands/past/recorded_run.h"
#include "launcher/commands/subcommand.h"
#include "supervisor/history/past_runs.h"
#include "supervisor/model/traceback.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {

namespace {

constexpr int kHistoryListVersion = 1;
constexpr int kExitNoSuchRun = 1;
constexpr size_t kMostReadingsShown = 16;
constexpr size_t kMostCrashesShown = 5;

using LauncherState = PastLauncher::State;

std::string LocalTime(double time) {
  const auto seconds = static_cast<time_t>(time);
  tm parts{};
  char text[32] = "";
  if (localtime_r(&seconds, &parts) != nullptr)
    strftime(text, sizeof text, "%Y-%m-%d %H:%M:%S", &parts);
  return text;
}

std::string Lasted(const PastRun& run) {
  return FormatDuration(FromSeconds(std::clamp(run.last_heard - run.started, 0.0, 1e9)));
}

const char* StateName(LauncherState state) {
  return state == LauncherState::kEnded     ? "ended"
         : state == LauncherState::kRunning ? "running"
         : state == LauncherState::kKilled  ? "killed"
                                            : "no ending";
}

std::string HeaderText(const PastLauncher& launcher, const char* key) {
  return Printable(Decoded<std::string>(launcher.header[key]));
}

std::string HostsOf(const PastRun& run) {
  return HeaderText(run.main(), "host") +
         (run.launchers.size() > 1 ? fmt::format(" +{}", run.launchers.size() - 1) : "");
}

// Earlier releases kept only the script and its arguments.
std::string CommandOf(const PastLauncher& launcher) {
  return HeaderText(launcher,
                    launcher.header["command_line"].is_null() ? "command" : "command_line");
}

std::string FormatList(const std::vector<PastRun>& runs) {
  if (runs.empty()) return "no run has been kept yet\n";
  std::vector<std::vector<std::string>> rows = {{"JOB", "STARTED", "LASTED", "ENDING", "STEPS",
                                                 "STEPS/S", "LOADER", "HOST", "GPUS", "FOLDER",
                                                 "COMMAND"}};
  for (auto run = runs.rbegin(); run != runs.rend(); ++run) {
    const PastLauncher& main = run->main();
    const auto [steps, rate, loader_share] = Decoded<PaceFigures>(main.ending["pace"]);
    rows.push_back({run->id, LocalTime(run->started), Lasted(*run),
                    main.state == LauncherState::kEnded
                        ? fmt::format("exit {}", Decoded<int>(main.ending["exit_code"]))
                        : StateName(main.state),
                    steps ? WithCommas(*steps) : "", rate ? FormatStepRate(*rate) : "",
                    loader_share ? FormatPercent(*loader_share) : "", HostsOf(*run),
                    Printable(main.gpus), ShortFolder(HeaderText(main, "folder")),
                    CommandOf(main)});
  }
  return FormatTable(rows);
}

std::string LastReadings(const PastLauncher& launcher) {
  const RecordedRun run = LoadRecordedRun({launcher.entry.path}).value_or({});
  std::string text;
  size_t shown = 0;
  for (const auto& [rank, curve] : run.ranks) {
    if (++shown > kMostReadingsShown) break;
    const MemoryPoint& last = curve.samples.back().point;
    text += fmt::format(
        "\n  {:<8} {}{} at {}, {} at most{}", fmt::format("rank {}", rank), FormatSize(last.ram()),
        last.ram_budget > 0 ? " of " + FormatSize(last.ram_budget) : "",
        LocalTime(run.started + curve.samples.back().time),
        FormatSize(curve.Peak([](const MemoryPoint& point) { return point.ram(); })),
        last.vram > 0 ? fmt::format("; {} on the GPU", FormatSize(last.vram)) : "");
  }
  const auto notice = std::find_if(run.events.rbegin(), run.events.rend(),
                                   [](const Json& event) { return !event["cause"].is_null(); });
  if (notice != run.events.rend())
    text += "\n  earlier  " + Printable(Decoded<std::string>((*notice)["cause"]["message"]));
  return text;
}

std::string EndingOf(const PastLauncher& launcher) {
  const std::string who = fmt::format("the launcher ({}, pid {})", HeaderText(launcher, "host"),
                                      Decoded<int>(launcher.header["pid"]));
  if (launcher.state == LauncherState::kRunning)
    return who + " is still running; see rankrun status there" + LastReadings(launcher);
  if (launcher.state == LauncherState::kKilled)
    return who + " was killed, and left no ending" + LastReadings(launcher);
  if (launcher.state == LauncherState::kSilent)
    return fmt::format(
        "{} was last heard of at {}: it was killed, its machine went down, or it could not write{}",
        who, LocalTime(launcher.last_heard), LastReadings(launcher));
  std::vector<std::string> lines;
  const auto text = Decoded<std::string>(launcher.ending["text"]);
  for (const std::string_view line : Split(text, '\n')) lines.push_back(Printable(line));
  return text.empty() ? "the job finished" : Join(lines, "\n");
}

// Those that were followed by a restart: the first at each line, but for the line of the ending's.
std::string EarlierCrashes(const PastLauncher& launcher) {
  const RecordedRun run = LoadRecordedRun({launcher.entry.path}).value_or({});
  const auto traceback_of = [](const Json& cause) {
    return Decoded<std::string>(cause["traceback"]);
  };
  std::set<std::string> places = {""};
  for (const Json& report : run.reports) places.insert(PlaceIn(traceback_of(report["root_cause"])));
  std::vector<std::string> blocks;
  for (const Json& event : run.events) {
    const Account cause{.traceback = traceback_of(event["cause"])};
    if (event["event"] != Json("interlude") || !places.insert(PlaceIn(cause.traceback)).second)
      continue;
    if (blocks.size() == kMostCrashesShown) blocks.erase(blocks.begin() + 1);
    const std::string headline =
        fmt::format("rankrun: in attempt {}, {}", Decoded<int>(event["attempt"]),
                    Printable(Decoded<std::string>(event["cause"]["message"])));
    blocks.push_back(ClosingBlock(headline, cause, {}) + "\n");
  }
  return Join(blocks, "");
}

std::string FormatRun(const PastRun& run) {
  const PastLauncher& main = run.main();
  std::string text =
      fmt::format("job {}  {}\nstarted {} on {}, and ran for {}{}\n", run.id, CommandOf(main),
                  LocalTime(run.started), HostsOf(run), Lasted(run),
                  main.state == LauncherState::kEnded
                      ? fmt::format("; exit status {}", Decoded<int>(main.ending["exit_code"]))
                      : "");
  for (const std::string& line :
       {DescribePlace(Decoded<std::string>(main.header["folder"]), main.gpus),
        Describe(Decoded<PaceFigures>(main.ending["pace"]))})
    text += line.empty() ? "" : line + "\n";
  text += fmt::format("{}rankrun: {}\n", EarlierCrashes(main), EndingOf(main));
  const auto killed =
      std::find_if(run.launchers.begin() + 1, run.launchers.end(), [](const PastLauncher& one) {
        return one.state == LauncherState::kKilled || one.state == LauncherState::kSilent;
      });
  return killed == run.launchers.end() ? text
                                       : fmt::format("{}rankrun: {}\n", text, EndingOf(*killed));
}

std::string FormatAsJson(const std::vector<PastRun>& runs) {
  Json::Array items;
  for (const PastRun& run : runs) {
    const PastLauncher& main = run.main();
    Json::Array hosts;
    for (const PastLauncher& launcher : run.launchers) hosts.push_back(launcher.header["host"]);
    items.emplace_back(Json::Object{{"id", run.id},
                                    {"run_id", main.header["run_id"]},
                                    {"command", main.header["command"]},
                                    {"command_line", main.header["command_line"]},
                                    {"folder", main.header["folder"]},
                                    {"gpus", main.gpus},
                                    {"hosts", hosts},
                                    {"started", run.started},
                                    {"seconds", run.last_heard - run.started},
                                    {"state", StateName(main.state)},
                                    {"exit_code", main.ending["exit_code"]},
                                    {"ending", main.ending["text"]},
                                    {"time", main.ending["time_use"]},
                                    {"pace", main.ending["pace"]},
                                    {"folders", run.Folders()}});
  }
  return Json(Json::Object{{"version", kHistoryListVersion}, {"runs", items}}).Pretty();
}

Result<std::string> ShowHistory(const Arguments& arguments) {
  if (const std::optional<std::string> wanted = arguments.Operand()) {
    RANKRUN_ASSIGN(const PastRun run, FindPastRun(*wanted));
    const std::optional<std::string> newer =
        wanted == "last" ? DescribeNewerRun(run) : std::nullopt;
    if (!arguments.Has("json")) return FormatRun(run) + (newer ? "rankrun: " + *newer + "\n" : "");
    if (newer) PrintMessageNow(*newer);
    return FormatAsJson({run});
  }
  RANKRUN_ASSIGN(const std::vector<PastRun> runs, LoadPastRuns());
  return arguments.Has("json") ? FormatAsJson(runs) : FormatList(runs);
}

Result<int> RunHistory(const Arguments& arguments) {
  const Result<std::string> text = ShowHistory(arguments);
  if (!text) PrintMessageNow(text.error().message);
  return text ? Print(*text) : kExitNoSuchRun;
}

}  // namespace

Subcommand HistorySubcommand() {
  return {"history",
          "[FLAGS] [JOB|last]",
          "list past runs, or print one's ending again",
          "Lists your past runs. With JOB, it prints that run's ending again. JOB is `last`, an id "
          "from the\n"
          "list, a launcher's pid, the start of a run id, or a part of the command.",
          {{"json", "", "Print JSON"}},
          1,
          RunHistory};
}

}  // namespace rankrun
