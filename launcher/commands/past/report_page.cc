#include "launcher/commands/past/report_page.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <set>

#include "base/json_fields.h"
#include "base/text.h"
#include "launcher/commands/past/growth.h"
#include "launcher/commands/past/plot.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {
namespace {

constexpr size_t kMostFullPlots = 16;
constexpr size_t kPlotsAmongMany = 4;
constexpr size_t kMostEvents = 100;

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:1160px;margin:20px auto;padding:0 20px;overflow-wrap:anywhere}
h1{font-size:22px;margin:0 0 4px} h2{font-size:17px;margin:22px 0 6px} p{margin:4px 0}
header{border-left:6px solid #b3261e;padding:2px 0 2px 14px} header.good{border-color:#1b7f3b} header.open{border-color:#777}
.dim,figcaption span,td:first-child{color:#5b6472} code,pre{font:13px ui-monospace,monospace}
pre{background:#f4f5f7;padding:10px;white-space:pre-wrap;max-height:22em;overflow:auto}
table{border-collapse:collapse} td{padding:2px 14px 2px 0;vertical-align:top} td:first-child{white-space:nowrap}
.finding{background:#fff4e0;padding:8px 12px;margin-top:14px}
.plots{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(440px,100%),1fr));gap:6px 20px}
.thumbnails{display:grid;grid-template-columns:repeat(auto-fill,minmax(64px,1fr));gap:4px;font-size:11px}
.thumbnails svg{background:#f4f5f7} .thumbnails .notable{outline:2px solid #b3261e}
figure{margin:0} svg{display:block;width:100%} figcaption{font-weight:600} figcaption span{font-weight:400}
.own{fill:#3b6fb6;background:#3b6fb6} .helpers{fill:#f0932b;background:#f0932b}
.shared{fill:#2a9d8f;background:#2a9d8f} .vram{fill:#7d55c7;background:#7d55c7}
.key i{display:inline-block;width:12px;height:12px;margin:0 5px -1px 0} .key span{margin-right:16px;white-space:nowrap}
text{font-size:11px;fill:#5b6472} text.y{text-anchor:end} text.x{text-anchor:middle} text.budget{fill:#b3261e}
.grid{stroke:#e3e6ea} path.budget{stroke:#b3261e;stroke-dasharray:6 3} .restart{stroke:#5b6472}
path.save{stroke:#111;stroke-width:2} path.renewal{stroke:#1b7f3b;stroke-width:2}
.forecast{stroke:#1c2430;stroke-width:1.5;stroke-dasharray:2 3} circle{fill:#1c2430}
</style>
)";

std::string Escaped(std::string_view text) {
  std::string html;
  for (const char c : EscapeUnicodeControls(text)) {
    const bool is_plain = !Contains("<>&\"'", {&c, 1}) &&
                          (static_cast<unsigned char>(c) >= ' ' || c == '\n' || c == '\t');
    html += is_plain ? std::string(1, c) : fmt::format("&#{};", c < ' ' ? 0xfffd : c);
  }
  return html;
}

std::string TextOf(const Json& json) { return Escaped(Decoded<std::string>(json)); }

std::string Row(const std::string& label, const std::string& html) {
  return fmt::format("<tr><td>{}<td>{}", label, html);
}

Bytes RamOf(const MemoryPoint& point) { return point.ram(); }
Bytes VramOf(const MemoryPoint& point) { return point.vram; }

// A node that left early has only its own account, so the one that went furthest counts.
Json FinalReport(const RecordedRun& run) {
  if (run.reports.empty()) return {};
  return *std::ranges::max_element(
      run.reports, {}, [](const Json& report) { return Decoded<int>(report["attempts"]); });
}

std::string VerdictSection(const RecordedRun& run) {
  const Json report = FinalReport(run);
  const Json& cause = report["root_cause"];
  const int status = Decoded<int>(report["exit_code"]);
  std::string title = "The job succeeded";
  for (const auto& [count, noun] :
       {std::pair("restarts", "restart"), {"recycles", "recycle"}, {"reforms", "re-form"}}) {
    if (const int number = Decoded<int>(report[count]))
      title += (Contains(title, ",") ? ", " : ", after ") + Counted(number, noun);
  }
  if (status != 0) title = TextOf(cause.is_null() ? report["error"] : cause["message"]);
  if (report.is_null()) {
    title = run.hosts_with_gaps.empty()
                ? "The job has no verdict: it is still running, or its launcher was killed"
                : "The job has no verdict in its history, which was cut short";
  }

  char started[32] = {};
  const auto seconds = static_cast<time_t>(run.started);
  tm parts{};
  strftime(started, sizeof started, "%Y-%m-%d %H:%M UTC", gmtime_r(&seconds, &parts));
  std::string html = fmt::format(
      R"(<title>rankrun: {}</title><header class="{}"><h1>{}</h1><p><code>{}</code><p class="dim">{}{} on {}, from {}, for {}. Run id {}.<table>)",
      Escaped(run.command.substr(0, 80)),
      report.is_null() ? "open"
      : status == 0    ? "good"
                       : "bad",
      title, Escaped(run.command),
      report.is_null() ? ""
                       : fmt::format("Exit status {}, {}. ", status,
                                     Counted(Decoded<int>(report["attempts"]), "attempt")),
      Counted(run.ranks.size(), "rank"), Escaped(JoinSome(run.hosts, run.hosts.size())), started,
      FormatDuration(FromSeconds(std::min(run.seconds, 1e9))), Escaped(run.run_id));
  for (const Json& detail : cause["details"].items())
    html += Row(TextOf(detail["label"]), TextOf(detail["text"]));
  if (const Json& time = report["time"]; !time.is_null()) {
    const auto of = [&](const char* key) { return Decoded<Duration>(time[key]); };
    html += Row("time", Describe(TimeUse{of("training_seconds"), of("starting_seconds"),
                                         of("hung_seconds"), of("redone_seconds"),
                                         of("waiting_seconds"), Decoded<bool>(time["saw_steps"])}));
  }
  if (const std::string pace = Describe(Decoded<PaceFigures>(report["pace"])); !pace.empty())
    html += Row("pace", pace);
  html += "</table>";
  if (cause["traceback"].text()) html += "<pre>" + TextOf(cause["traceback"]) + "</pre>";
  return html + "</header>\n";
}

std::string GapFinding(const RecordedRun& run) {
  const std::vector<std::string>& hosts = run.hosts_with_gaps;
  if (hosts.empty()) return {};
  return fmt::format(
      R"(<p class="finding"><b>This history is incomplete:</b> it was cut short on {}, as a full or stuck disk does.)",
      Escaped(JoinSome(hosts, hosts.size())));
}

std::string GrowthFinding(const RecordedRun& run) {
  struct Part {
    Bytes MemoryPoint::*bytes;
    const char* sentence;
  };
  constexpr std::array<Part, 4> kParts = {
      {{&MemoryPoint::own, "The ranks&#39; own heaps keep growing"},
       {&MemoryPoint::helpers, "The loaders or other helpers keep growing"},
       {&MemoryPoint::shared, "Shared memory keeps growing"},
       {&MemoryPoint::vram, "GPU memory keeps growing"}}};
  std::string html;
  for (const Part& part : kParts) {
    const std::optional<Growth> growth = FindGrowth(run, part.bytes);
    if (!growth) continue;
    html += fmt::format(
        R"(<p class="finding"><b>{}</b> in {} of {}, which looks like a leak: by {} in {} on rank {}.)",
        part.sentence, growth->ranks, Counted(run.ranks.size(), "rank"), FormatSize(growth->bytes),
        FormatDuration(FromSeconds(std::min(growth->seconds, 1e9))), growth->rank);
  }
  return html;
}

Marks MarksOf(const RecordedRun& run, int rank, bool of_vram) {
  Marks marks;
  std::set<int> attempts = {0};
  for (const Json& event : run.events) {
    const auto time = Decoded<double>(event["time"]);
    if (event["event"] == Json("attempt_started") &&
        attempts.insert(Decoded<int>(event["attempt"])).second)
      marks.restarts.push_back(time);
    if (event["event"] == Json("saved")) marks.saves.push_back(time);
    if (event["event"] == Json("loader_renewed") && event["rank"] == Json(rank) && !of_vram)
      marks.renewals.push_back(time);
    const Json& forecast = event["forecast"];
    if (!forecast.is_null() && event["cause"]["rank"] == Json(rank) &&
        forecast["of_vram"] == Json(of_vram)) {
      marks.forecasts.push_back(
          {time, Decoded<double>(forecast["seconds"]), Decoded<Bytes>(forecast["limit"])});
    }
  }
  return marks;
}

// The cause's rank, those with the highest peaks, and a middling one to compare with.
std::set<int> RanksToPlot(const RecordedRun& run, Bytes (*of)(const MemoryPoint&)) {
  std::vector<std::pair<Bytes, int>> by_peak;
  for (const auto& [rank, curve] : run.ranks) by_peak.emplace_back(-curve.Peak(of), rank);
  std::ranges::sort(by_peak);
  std::set<int> ranks = {by_peak[by_peak.size() / 2].second};
  const Json blamed = FinalReport(run)["root_cause"]["rank"];
  if (!blamed.is_null() && run.ranks.contains(Decoded<int>(blamed)))
    ranks.insert(Decoded<int>(blamed));
  for (const auto& [peak, rank] : by_peak) {
    if (by_peak.size() <= kMostFullPlots || ranks.size() < kPlotsAmongMany) ranks.insert(rank);
  }
  return ranks;
}

std::string MemorySection(const RecordedRun& run, bool of_vram) {
  const auto of = of_vram ? VramOf : RamOf;
  Bytes peak = 0;
  Bytes budget = 0;
  for (const auto& [rank, curve] : run.ranks) {
    peak = std::max(peak, curve.Peak(of));
    budget = std::max(
        budget, of_vram ? curve.Peak([](const MemoryPoint& point) { return point.vram_budget; })
                        : curve.Peak([](const MemoryPoint& point) { return point.ram_budget; }));
  }
  if (peak == 0)
    return of_vram ? "" : "<h2>RAM</h2><p>The job ended before its memory was sampled.";
  // A budget far above all use would flatten the curves.
  const Axes axes{run.seconds, std::max(peak, budget / 4 <= peak ? budget : 0) / 7 * 8, of_vram};
  std::string html =
      of_vram
          ? R"(<h2>GPU memory</h2><p class="key">)"
          : R"(<h2>RAM</h2><p class="key"><span><i class="own"></i>the rank itself</span> <span><i class="helpers"></i>loaders and )"
            R"(other helpers</span> <span><i class="shared"></i>shared memory</span> )";
  html +=
      R"(<span class="dim">&#9474; restart</span> <span class="dim">&#9679;&#8943; leak forecast</span>)";
  for (const auto& [name, key] : {std::pair("saved", "ticks below: saves"),
                                  {"loader_renewed", "ticks above: loader workers renewed"}}) {
    if (std::ranges::any_of(
            run.events, [name = name](const Json& event) { return event["event"] == Json(name); }))
      html += fmt::format(R"( <span class="dim">{}</span>)", key);
  }
  if (budget > axes.top)
    html += fmt::format(R"( <span class="dim">the budget, {}, is far above</span>)",
                        FormatSize(budget));
  const std::set<int> plotted = RanksToPlot(run, of);
  const bool is_many = plotted.size() < run.ranks.size();
  if (is_many)
    html +=
        R"(<p class="dim">In full: the rank that ended the job, if one did, those with the highest peaks, and the median one.)";
  html += R"(<div class="plots">)";
  for (const int rank : plotted) {
    const RankCurve& curve = run.ranks.at(rank);
    html += fmt::format(
        "<figure><figcaption>rank {} <span>{}, peak {}</span></figcaption>{}</figure>\n", rank,
        Escaped(curve.host), FormatSize(curve.Peak(of)),
        PlotRank(curve, axes, MarksOf(run, rank, of_vram)));
  }
  html += "</div>";
  if (!is_many) return html;
  html += R"(<p class="dim">Every rank, on the same scale:<div class="thumbnails">)";
  for (const auto& [rank, curve] : run.ranks) {
    html += fmt::format("<div{} title=\"{}, peak {}\">{}{}</div>\n",
                        plotted.contains(rank) ? R"( class="notable")" : "", Escaped(curve.host),
                        FormatSize(curve.Peak(of)), PlotThumbnail(curve, axes), rank);
  }
  return html + "</div>";
}

std::string CleanupSection(const RecordedRun& run) {
  Cleanup total;
  std::string left;
  for (const Json& cleanup : run.cleanups) {
    total.processes += Decoded<int>(cleanup["processes"]);
    total.ipc.semaphores += Decoded<int>(cleanup["semaphores"]);
    total.ipc.segments += Decoded<int>(cleanup["segments"]);
    total.ipc.bytes += Decoded<Bytes>(cleanup["shared_memory_bytes"]);
    total.ipc.folders += Decoded<int>(cleanup["temp_folders"]);
  }
  for (const Json& event : run.events) {
    for (const char* list : {"survivors", "left"}) {
      for (const Json& one : event["cleanup"][list].items()) {
        if (left.size() < 16 * kKiB) left += Row("left on " + TextOf(event["host"]), TextOf(one));
      }
    }
  }
  const std::string summary = Summary(total);
  return fmt::format("<h2>Cleaned</h2><p>{}.<table>{}</table>\n",
                     summary.empty() ? "Nothing had to be removed" : summary, left);
}

std::string EventSection(const RecordedRun& run) {
  std::vector<std::string> rows;
  std::set<std::string> told;  // every node records what concerns the whole job
  for (const Json& event : run.events) {
    std::vector<std::string> parts;
    if (event["cause"]["message"].text()) parts.push_back(TextOf(event["cause"]["message"]));
    for (const Json& detail : event["cause"]["details"].items()) {
      if (detail["label"] == Json("forecast") || detail["label"] == Json("trend") ||
          detail["label"] == Json("grows"))
        parts.push_back(TextOf(detail["text"]));
    }
    if (event["next"].text())
      parts.push_back(Escaped(
          Trim(Decoded<std::string>(event["next"]) + " " + Decoded<std::string>(event["note"]))));
    const std::string text = Join(parts, "; ");
    if (text.empty() || !told.insert(event["attempt"].Compact() + text).second) continue;
    rows.push_back(Row(
        FormatDuration(FromSeconds(std::clamp(Decoded<double>(event["time"]), 0.0, 1e9))), text));
  }
  if (rows.empty()) return {};
  const size_t skipped = rows.size() - std::min(rows.size(), kMostEvents);
  rows.erase(rows.begin(), rows.begin() + static_cast<ptrdiff_t>(skipped));
  const bool was_trimmed = std::ranges::any_of(
      run.events, [](const Json& event) { return event["event"] == Json("trimmed"); });
  const std::string earlier =
      was_trimmed ? "earlier events, the oldest of which were trimmed from the history"
                  : Counted(skipped, "earlier event");
  return fmt::format("<h2>Events</h2><table>{}{}</table>\n",
                     skipped > 0 || was_trimmed ? Row("", earlier) : "", Join(rows, "\n"));
}

}  // namespace

std::string FormatReportPage(const RecordedRun& run) {
  return kHead + VerdictSection(run) + GapFinding(run) + GrowthFinding(run) +
         MemorySection(run, false) + MemorySection(run, true) + CleanupSection(run) +
         EventSection(run) + "</html>\n";
}

}  // namespace rankrun
