#include "launcher/commands/past/recorded_run.h"

#include <algorithm>

#include "base/files.h"
#include "base/json_fields.h"
#include "base/text.h"

namespace rankrun {
namespace {

constexpr size_t kLargestFile = 64 * kMiB;
constexpr int kDeepestFolder = 3;
constexpr size_t kMostRows = 600;

struct NodeRun {
  std::string folder;
  std::vector<Json> events;
  std::vector<MemoryRow> rows;
  double start = 0;
  double end = 0;

  const Json& header() const { return events.front(); }
};

std::vector<Json> ReadLines(const std::string& path) {
  const std::string text = ReadFile(path, kLargestFile).value_or("");
  std::vector<Json> lines;
  for (const std::string_view line : Split(text, '\n')) {
    Result<Json> json = Json::Parse(line);
    const double time = json ? (*json)["time"].number().value_or(0) : 0;
    if (time > 0 && time < 1e11) lines.push_back(std::move(*json));
  }
  return lines;
}

Status FindNodeRuns(const std::string& folder, int depth, std::map<std::string, NodeRun>& found) {
  const std::string path = folder + "/" + kEventsFile;
  NodeRun run{folder, ReadLines(path)};
  if (run.events.empty() || run.header()["event"] != Json("run_started")) {
    for (const std::string& name :
         depth < kDeepestFolder ? ListFolder(folder) : std::vector<std::string>()) {
      const std::string inner = fmt::format("{}/{}", folder, name);
      if (IsFolder(inner)) RANKRUN_TRY(FindNodeRuns(inner, depth + 1, found));
    }
    return kOk;
  }
  if (Decoded<int>(run.header()["version"]) > kHistoryVersion) {
    return Fail("{} was written by a newer rankrun; use that one", Printable(path));
  }
  run.start = Decoded<double>(run.header()["time"]);
  run.end = std::max(run.start, Decoded<double>(run.events.back()["time"]));
  for (const Json& line : ReadLines(folder + "/" + kMemoryFile)) {
    if (std::optional<MemoryRow> row = MemoryRowFromJson(line)) {
      run.end = std::max(run.end, row->time);
      run.rows.push_back(std::move(*row));
    }
  }
  Thin(run.rows, kMostRows);
  found.emplace(run.header().Compact(), std::move(run));  // a folder may be reached twice
  return kOk;
}

// Nodes of one job have one id and ran at the same time.
std::vector<const NodeRun*> LatestJob(const std::map<std::string, NodeRun>& found) {
  std::vector<const NodeRun*> by_end;
  by_end.reserve(found.size());
  for (const auto& [header, run] : found) by_end.push_back(&run);
  std::ranges::sort(by_end, std::greater(), &NodeRun::end);
  std::vector<const NodeRun*> job = {by_end[0]};
  double start = by_end[0]->start;
  for (auto run = by_end.begin() + 1; run != by_end.end() && (*run)->end > start; ++run) {
    if ((*run)->header()["run_id"] != job[0]->header()["run_id"]) continue;
    start = std::min(start, (*run)->start);
    job.push_back(*run);
  }
  std::ranges::sort(job, {}, &NodeRun::start);
  return job;
}

// The latest total, and the attempts after it. The first release wrote a total only at the end.
std::vector<Json> CleanupsOf(const NodeRun& node) {
  std::vector<Json> cleanups;
  for (const Json& event : node.events) {
    const Json& total =
        event["report"].is_null() ? event["cleanup_total"] : event["report"]["cleanup"];
    if (!total.is_null()) {
      cleanups = {total};
    } else if (event["event"] == Json("attempt_ended")) {
      cleanups.push_back(event["cleanup"]);
    }
  }
  return cleanups;
}

bool HasGaps(const NodeRun& node) {
  const auto ends_mid_line = [&](const char* name) {
    return ReadFileTail(node.folder + "/" + name, 1).value_or("").find_first_not_of('\n') == 0;
  };
  return Exists(node.folder + "/" + kGapFile) || ends_mid_line(kEventsFile) ||
         ends_mid_line(kMemoryFile);
}

void Add(const NodeRun& node, RecordedRun& run) {
  const auto host = Decoded<std::string>(node.header()["host"]);
  run.hosts.push_back(host);
  if (HasGaps(node)) run.hosts_with_gaps.push_back(host);
  std::ranges::copy(CleanupsOf(node), std::back_inserter(run.cleanups));
  run.seconds = std::max(run.seconds, node.end - run.started);
  for (Json event : node.events) {
    event.Set("time", Decoded<double>(event["time"]) - run.started);
    event.Set("host", host);
    if (!event["report"].is_null()) run.reports.push_back(event["report"]);
    if (event["event"] == Json("steps_began"))
      run.steps_began.try_emplace(Decoded<int>(event["attempt"]), Decoded<double>(event["time"]));
    run.events.push_back(std::move(event));
  }
  for (const MemoryRow& row : node.rows) {
    for (int rank = 0; rank < std::ssize(row.ranks); ++rank) {
      if (row.ranks[rank].ram() == 0) continue;  // not started, or gone
      RankCurve& curve = run.ranks[row.first_rank + rank];
      curve.host = host;
      curve.samples.push_back({row.time - run.started, row.attempt, row.ranks[rank]});
    }
  }
}

}  // namespace

Bytes RankCurve::Peak(Bytes (*of)(const MemoryPoint&)) const {
  Bytes peak = 0;
  for (const Sample& sample : samples) peak = std::max(peak, of(sample.point));
  return peak;
}

Result<RecordedRun> LoadRecordedRun(const std::vector<std::string>& folders) {
  std::map<std::string, NodeRun> found;
  for (const std::string& folder : folders) {
    if (!IsFolder(folder))
      return Fail("{} is not a folder; give the job's --log-dir", Quoted(folder));
    RANKRUN_TRY(FindNodeRuns(folder, 0, found));
  }
  if (found.empty())
    return Fail("there is no run in {}; give the folder that was the job's --log-dir",
                Quoted(Join(folders, ", ")));
  const std::vector<const NodeRun*> job = LatestJob(found);
  RecordedRun run{.run_id = Decoded<std::string>(job[0]->header()["run_id"]),
                  .command = Decoded<std::string>(job[0]->header()["command"]),
                  .started = job[0]->start,
                  .other_runs = static_cast<int>(found.size() - job.size())};
  // Another of the folders may hold another job, and its page.
  run.folder = *std::ranges::max_element(folders, {}, [&](const std::string& folder) {
    return std::ranges::any_of(job, [&](const NodeRun* node) {
      return node->folder == folder || node->folder.starts_with(folder + "/");
    });
  });
  for (const NodeRun* node : job) Add(*node, run);
  std::ranges::sort(run.hosts, NaturalLess);
  std::ranges::stable_sort(run.events, {},
                           [](const Json& event) { return Decoded<double>(event["time"]); });
  for (auto& [rank, curve] : run.ranks)
    std::ranges::stable_sort(curve.samples, {}, &RankCurve::Sample::time);
  return run;
}

}  // namespace rankrun
