#include "launcher/commands/live/status_view.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "launcher/commands/layout.h"
#include "launcher/commands/live/running_jobs.h"
#include "supervisor/status/figures.h"

namespace rankrun {
namespace {

constexpr int kShortestSparkline = 6;
constexpr int kLongestSparkline = 60;

std::string Painted(const std::string& text, const char* colour, const Screen& screen) {
  return colour != nullptr && screen.has_colour ? fmt::format("\x1b[{}m{}\x1b[0m", colour, text)
                                                : text;
}

// Scaled to its own range, but a change of under a twentieth stays low.
std::string Sparkline(const std::vector<Bytes>& values, int width, const Screen& screen) {
  constexpr std::string_view kBlocks = "▁▂▃▄▅▆▇█";
  constexpr std::string_view kPlain = "_.,-=+*#";
  if (values.empty()) return {};
  const auto [low, high] = std::ranges::minmax(values);
  const Bytes range = std::max({high - low, high / 20, Bytes{1}});
  const size_t count = std::min<size_t>(values.size(), width);
  std::string line;
  for (size_t at = 1; at <= count; ++at) {
    const size_t level = (values[at * values.size() / count - 1] - low) * 7 / range;
    line += screen.has_unicode ? kBlocks.substr(3 * level, 3) : kPlain.substr(level, 1);
  }
  return line;
}

std::string Cut(const std::string& text, int columns) {
  if (std::ssize(text) <= columns) return text;
  size_t end = std::max(columns - 3, 0);
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;
  return text.substr(0, end) + "...";
}

void AddHeading(const JobStatus& job, const Screen& screen, std::vector<std::string>& lines) {
  lines.push_back(Painted(Cut(Title(job), screen.columns), kBold, screen));
  std::vector<std::string> facts = {
      Printable(job.state), "up " + FormatDuration(FromSeconds(std::round(job.uptime_seconds)))};
  if (job.nodes > 1)
    facts.push_back(Counted(job.nodes, "node") +
                    (job.silent_nodes > 0 ? fmt::format(" ({} silent)", job.silent_nodes) : ""));
  if (job.attempts > 0)
    facts.push_back(fmt::format("restarts {}/{}", job.restarts, job.max_restarts));
  if (!job.after_next_save.empty())
    facts.push_back(fmt::format("will {} after its next save", Printable(job.after_next_save)));
  if (job.recycles > 0) facts.push_back(Counted(job.recycles, "recycle"));
  if (job.reforms > 0) facts.push_back(Counted(job.reforms, "re-form"));
  if (job.saves)
    facts.push_back(job.seconds_since_save
                        ? fmt::format("saved {} ago", FormatDuration(FromSeconds(
                                                          std::round(*job.seconds_since_save))))
                        : "no save yet");
  facts.push_back(fmt::format("pid {}", job.pid));
  if (!job.run_id.empty()) facts.push_back("run id " + Printable(job.run_id));
  for (const std::string& line :
       {Join(facts, ", "), DescribePlace(job.folder, job.gpus), Describe(job.pace)}) {
    if (!line.empty()) lines.push_back(screen.rows > 0 ? Cut(line, screen.columns) : line);
  }
}

// Those that have failed or are nearest to a limit, in their order.
std::vector<Json> MostNotable(std::vector<Json> ranks, size_t most) {
  std::ranges::stable_sort(ranks, std::greater(), [](const Json& rank) {
    return std::tuple(rank["exit_code"].integer() > 0,
                      std::max(Fullness(rank["ram_bytes"], rank["ram_budget_bytes"]),
                               Fullness(rank["vram_bytes"], rank["vram_budget_bytes"])),
                      Decoded<Bytes>(rank["ram_bytes"]));
  });
  ranks.resize(std::min(ranks.size(), most));
  std::ranges::sort(ranks, {}, [](const Json& rank) { return Decoded<int>(rank["rank"]); });
  return ranks;
}

Cell CellOf(const Figure& figure, const Json& rank) {
  return figure.column.format(rank[figure.key], rank);
}

bool IsShown(const Figure& figure, const std::vector<Json>& ranks, bool has_hosts) {
  const std::string_view key = figure.key;
  if (key == "gpu" || key == "vram_bytes" || key == "loader_share" ||
      key == "collectives_per_second" || key == "delay_share")
    return std::ranges::any_of(ranks, [&](const Json& rank) { return !rank[key].is_null(); });
  return figure.column.title != nullptr && (key != "host" || has_hosts);
}

void AddTable(const std::vector<Json>& ranks, bool has_hosts, const Screen& screen,
              std::vector<std::string>& lines) {
  std::vector<std::pair<const Figure*, int>> shown;
  int total = 0;
  for (const Figure& figure : AllFigures()) {
    if (!IsShown(figure, ranks, has_hosts)) continue;
    size_t width = std::string_view(figure.column.title).size();
    for (const Json& rank : ranks) width = std::max(width, CellOf(figure, rank).text.size());
    total += shown.emplace_back(&figure, width + 1).second;
  }
  while (total + (screen.has_sparklines ? kShortestSparkline : -1) > screen.columns &&
         shown.size() > 1) {
    const auto least = std::ranges::min_element(
        shown, {}, [](const auto& entry) { return entry.first->column.importance; });
    total -= least->second;
    shown.erase(least);
  }
  const int gap =
      total + static_cast<int>(shown.size()) + (screen.has_sparklines ? 20 : 0) <= screen.columns
          ? 1
          : 0;
  const int sparkline =
      screen.has_sparklines
          ? std::clamp(screen.columns - total - gap * static_cast<int>(shown.size()), 0,
                       kLongestSparkline)
          : 0;
  const auto add_row = [&](const auto& cell_of, const std::string& last) {
    std::string line;
    for (const auto& [figure, width] : shown) {
      const Cell cell = cell_of(*figure);
      line += Painted(fmt::format("{:>{}}", cell.text, width - 1), cell.colour, screen) +
              std::string(1 + gap, ' ');
    }
    line += last;
    lines.push_back(line.substr(0, line.find_last_not_of(' ') + 1));
  };
  add_row(
      [](const Figure& figure) {
        return Cell{figure.column.title, kDim};
      },
      sparkline > 0 ? Painted(sparkline >= 16 ? "RAM, LAST MINUTE" : "RAM", kDim, screen) : "");
  for (const Json& rank : ranks) {
    add_row([&](const Figure& figure) { return CellOf(figure, rank); },
            Sparkline(Decoded<std::vector<Bytes>>(rank["recent_ram_bytes"]), sparkline, screen));
  }
}

// Ranks usually leak alike, so the first few do.
void AddGrowth(const std::vector<Json>& ranks, const Screen& screen,
               std::vector<std::string>& lines) {
  int left = 2;
  for (const Json& rank : ranks) {
    if (!rank["grows"].text() || left-- <= 0) continue;
    const std::string line = fmt::format("rank {} grows: {}", Decoded<int>(rank["rank"]),
                                         Printable(*rank["grows"].text()));
    lines.push_back(screen.rows > 0 ? Cut(line, screen.columns) : line);
  }
}

}  // namespace

std::vector<std::string> FormatStatus(const std::vector<JobStatus>& jobs, const Screen& screen) {
  constexpr int kLinesBesideRanks = 7;
  std::vector<std::string> lines;
  for (const JobStatus& job : jobs) {
    if (!lines.empty()) lines.emplace_back();
    AddHeading(job, screen, lines);
    if (job.ranks.empty()) continue;
    const size_t room =
        screen.rows == 0
            ? SIZE_MAX
            : std::max(screen.rows / static_cast<int>(jobs.size()) - kLinesBesideRanks, 1);
    AddTable(MostNotable(job.ranks, room), job.nodes > 1, screen, lines);
    AddGrowth(job.ranks, screen, lines);
    if (job.ranks.size() > room) {
      lines.push_back(Painted(Cut(fmt::format("and {} that are further from a limit",
                                              Counted(job.ranks.size() - room, "rank")),
                                  screen.columns),
                              kDim, screen));
    }
  }
  if (jobs.empty()) lines.emplace_back("no job of yours is running here");
  if (screen.rows > 0 && std::ssize(lines) > screen.rows) lines.resize(screen.rows);
  return lines;
}

}  // namespace rankrun
