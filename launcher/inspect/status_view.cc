#include "launcher/inspect/status_view.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace rankrun {
namespace {

constexpr const char* kBold = "1";
constexpr const char* kDim = "2";
constexpr const char* kRed = "31";
constexpr const char* kYellow = "33";
constexpr int kShortestSparkline = 6;
constexpr int kLongestSparkline = 60;

struct Cell {
  std::string text;
  const char* colour = nullptr;
};

struct Column {
  const char* title;
  int importance;
  Cell (*of)(const RankVitals&);
};

std::string ShortSize(Bytes bytes) {
  const double gib = static_cast<double>(bytes) / kGiB;
  return gib >= 1 ? fmt::format("{:.{}f}G", gib, gib < 100 ? 1 : 0)
                  : fmt::format("{}M", (bytes + kMiB / 2) / kMiB);
}

std::string ShortTime(double seconds) {
  for (const auto& [limit, unit, name] :
       {std::tuple(100.0, 1.0, "s"), {6000.0, 60.0, "m"}, {172800.0, 3600.0, "h"}}) {
    if (seconds < limit) return fmt::format("{:.0f}{}", seconds / unit, name);
  }
  return fmt::format("{:.0f}d", std::min(seconds / 86400, 999.0));
}

double Fullness(Bytes used, std::optional<Bytes> budget) {
  return budget > 0 ? static_cast<double>(used) / static_cast<double>(*budget) : 0;
}

Cell Against(Bytes used, std::optional<Bytes> budget) {
  const double full = Fullness(used, budget);
  return {ShortSize(used) + (budget ? "/" + ShortSize(*budget) : ""), full >= 0.9   ? kRed
                                                                      : full >= 0.8 ? kYellow
                                                                                    : nullptr};
}

Cell StateOf(const RankVitals& rank) {
  if (rank.exit_code)
    return {fmt::format("exit {}", *rank.exit_code), rank.exit_code == 0 ? kDim : kRed};
  return {Printable(rank.state),
          rank.state == "in-kernel" || rank.state == "stopped" ? kYellow : nullptr};
}

Cell TrendOf(const RankVitals& rank) {
  const double rate = rank.trend_bytes_per_second.value_or(0);
  const bool fast = std::abs(rate) >= kMiB;
  std::string text = rate == 0
                         ? "flat"
                         : fmt::format("{}{}/{}", rate > 0 ? "+" : "-",
                                       ShortSize(std::llround(std::abs(rate) * (fast ? 1 : 3600))),
                                       fast ? "s" : "h");
  if (rank.exit_code) text = "-";
  return {text};
}

Cell TimeLeft(const RankVitals& rank) {
  if (!rank.seconds_to_limit) return {"-"};
  return {ShortTime(*rank.seconds_to_limit), *rank.seconds_to_limit < 3600 ? kYellow : nullptr};
}

constexpr Column kColumns[] = {
    {"RANK", 9, [](const RankVitals& rank) { return Cell{std::to_string(rank.rank)}; }},
    {"HOST", 3,
     [](const RankVitals& rank) {
       return Cell{Printable(rank.host.substr(0, rank.host.find('.')))};
     }},
    {"PID", 2, [](const RankVitals& rank) { return Cell{std::to_string(rank.pid)}; }},
    {"STATE", 7, StateOf},
    {"PROCS", 0, [](const RankVitals& rank) { return Cell{std::to_string(rank.processes)}; }},
    {"CPU", 6,
     [](const RankVitals& rank) { return Cell{fmt::format("{:.0f}%", rank.cpu_percent)}; }},
    {"RAM", 8,
     [](const RankVitals& rank) { return Against(rank.ram_bytes, rank.ram_budget_bytes); }},
    {"SHM", 1, [](const RankVitals& rank) { return Cell{ShortSize(rank.shared_bytes)}; }},
    {"VRAM", 7,
     [](const RankVitals& rank) {
       return rank.vram_bytes ? Against(*rank.vram_bytes, rank.vram_budget_bytes) : Cell{"-"};
     }},
    {"TREND", 5, TrendOf},
    {"LIMIT", 5, TimeLeft},
    {"QUIET", 4, [](const RankVitals& rank) { return Cell{ShortTime(rank.seconds_since_output)}; }},
};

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

void AddHeading(const JobVitals& job, const Screen& screen, std::vector<std::string>& lines) {
  lines.push_back(
      Painted(Cut(fmt::format("job {}  {}", job.pid, Printable(job.command)), screen.columns),
              kBold, screen));
  std::vector<std::string> facts = {
      Printable(job.state), "up " + FormatDuration(FromSeconds(std::round(job.uptime_seconds)))};
  if (job.nodes > 1)
    facts.push_back(Counted(job.nodes, "node") +
                    (job.silent_nodes > 0 ? fmt::format(" ({} silent)", job.silent_nodes) : ""));
  if (job.attempts > 0)
    facts.push_back(fmt::format("restarts {}/{}", job.restarts, job.max_restarts));
  if (job.recycles > 0) facts.push_back(Counted(job.recycles, "recycle"));
  if (job.reforms > 0) facts.push_back(Counted(job.reforms, "re-form"));
  if (!job.run_id.empty()) facts.push_back("id " + Printable(job.run_id));
  lines.push_back(Cut(Join(facts, ", "), screen.columns));
}

// Those that have failed or are nearest to a limit, in their order.
std::vector<RankVitals> MostNotable(std::vector<RankVitals> ranks, size_t most) {
  std::ranges::stable_sort(ranks, std::greater(), [](const RankVitals& rank) {
    return std::tuple(rank.exit_code > 0,
                      std::max(Fullness(rank.ram_bytes, rank.ram_budget_bytes),
                               Fullness(rank.vram_bytes.value_or(0), rank.vram_budget_bytes)),
                      rank.ram_bytes);
  });
  ranks.resize(std::min(ranks.size(), most));
  std::ranges::sort(ranks, {}, &RankVitals::rank);
  return ranks;
}

void AddTable(const std::vector<RankVitals>& ranks, bool has_hosts, const Screen& screen,
              std::vector<std::string>& lines) {
  const bool has_vram = std::ranges::any_of(
      ranks, [](const RankVitals& rank) { return rank.vram_bytes.has_value(); });
  std::vector<std::pair<const Column*, int>> shown;
  int total = 0;
  for (const Column& column : kColumns) {
    const std::string_view title = column.title;
    if ((title == "HOST" && !has_hosts) || (title == "VRAM" && !has_vram)) continue;
    size_t width = title.size();
    for (const RankVitals& rank : ranks) width = std::max(width, column.of(rank).text.size());
    total += shown.emplace_back(&column, width + 1).second;
  }
  while (total + (screen.has_sparklines ? kShortestSparkline : -1) > screen.columns &&
         shown.size() > 1) {
    const auto least = std::ranges::min_element(
        shown, {}, [](const auto& entry) { return entry.first->importance; });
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
    for (const auto& [column, width] : shown) {
      const Cell cell = cell_of(*column);
      line += Painted(fmt::format("{:>{}}", cell.text, width - 1), cell.colour, screen) +
              std::string(1 + gap, ' ');
    }
    line += last;
    lines.push_back(line.substr(0, line.find_last_not_of(' ') + 1));
  };
  add_row(
      [](const Column& column) {
        return Cell{column.title, kDim};
      },
      sparkline > 0 ? Painted(sparkline >= 16 ? "RAM, LAST MINUTE" : "RAM", kDim, screen) : "");
  for (const RankVitals& rank : ranks) {
    add_row([&](const Column& column) { return column.of(rank); },
            Sparkline(rank.recent_ram_bytes, sparkline, screen));
  }
}

}  // namespace

std::vector<std::string> FormatStatus(const std::vector<JobVitals>& jobs, const Screen& screen) {
  constexpr int kLinesBesideRanks = 5;
  std::vector<std::string> lines;
  for (const JobVitals& job : jobs) {
    if (!lines.empty()) lines.emplace_back();
    AddHeading(job, screen, lines);
    if (job.ranks.empty()) continue;
    const size_t room =
        screen.rows == 0
            ? SIZE_MAX
            : std::max(screen.rows / static_cast<int>(jobs.size()) - kLinesBesideRanks, 1);
    AddTable(MostNotable(job.ranks, room), job.nodes > 1, screen, lines);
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
