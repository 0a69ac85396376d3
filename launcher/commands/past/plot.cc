#include "launcher/commands/past/plot.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace rankrun {
namespace {

using Sample = RankCurve::Sample;
using Level = Bytes (*)(const MemoryPoint&);

// Where the curves go, in the units of the SVG.
struct Canvas {
  Axes axes;
  double left;
  double right;
  double top;
  double bottom;

  double X(double time) const {
    return left + (right - left) * time / std::max(axes.seconds, 1e-3);
  }
  double Y(Bytes bytes) const {
    return bottom - (bottom - top) * std::min(static_cast<double>(bytes) /
                                                  static_cast<double>(std::max<Bytes>(axes.top, 1)),
                                              1.0);
  }
  Bytes Total(const MemoryPoint& point) const { return axes.of_vram ? point.vram : point.ram(); }
  Bytes Budget(const MemoryPoint& point) const {
    return axes.of_vram ? point.vram_budget : point.ram_budget;
  }
};

std::string Line(const char* style, double x1, double y1, double x2, double y2) {
  return fmt::format(R"(<path class="{}" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)", style, x1, y1, x2,
                     y2);
}

std::string Label(const char* style, double x, double y, const std::string& text) {
  return fmt::format(R"(<text class="{}" x="{:.0f}" y="{:.0f}">{}</text>)", style, x, y, text);
}

// One shape for each attempt, unless they are too short to see.
std::string Area(const Canvas& canvas, std::span<const Sample> samples, const char* style,
                 Level level) {
  std::string path;
  for (size_t at = 0, first = 0; at < samples.size(); ++at) {
    const double x = canvas.X(samples[at].time);
    if (at == first) path += fmt::format("M{:.1f} {:.0f}", x, canvas.bottom);
    path += fmt::format("L{:.1f} {:.1f}", x, canvas.Y(level(samples[at].point)));
    if (at + 1 < samples.size() &&
        (samples[at + 1].attempt == samples[at].attempt || at - first < 2))
      continue;
    path += fmt::format("h1V{:.0f}Z", canvas.bottom);
    first = at + 1;
  }
  return fmt::format(R"(<path class="{}" d="{}"/>)", style, path);
}

// Stacked by drawing the sums from the back.
std::string Areas(const Canvas& canvas, std::span<const Sample> samples) {
  if (canvas.axes.of_vram)
    return Area(canvas, samples, "vram", [](const MemoryPoint& point) { return point.vram; });
  return Area(canvas, samples, "shared", [](const MemoryPoint& point) { return point.ram(); }) +
         Area(canvas, samples, "helpers",
              [](const MemoryPoint& point) { return point.own + point.helpers; }) +
         Area(canvas, samples, "own", [](const MemoryPoint& point) { return point.own; });
}

Bytes BudgetOf(const Canvas& canvas, const RankCurve& curve) {
  Bytes budget = 0;
  for (const Sample& sample : curve.samples) budget = std::max(budget, canvas.Budget(sample.point));
  return budget;
}

std::string Grid(const Canvas& canvas) {
  std::string svg;
  Bytes step = kMiB;
  while (step * 5 < canvas.axes.top) step *= 2;
  for (Bytes bytes = 0; bytes <= canvas.axes.top; bytes += step) {
    const std::string size = bytes == 0 ? "0"
                             : bytes >= kGiB
                                 ? fmt::format("{:g} GiB", static_cast<double>(bytes) / kGiB)
                                 : fmt::format("{} MiB", bytes / kMiB);
    svg += Line("grid", canvas.left, canvas.Y(bytes), canvas.right, canvas.Y(bytes)) +
           Label("y", canvas.left - 6, canvas.Y(bytes) + 4, size);
  }
  const double seconds = canvas.axes.seconds;
  const auto [unit, name] = seconds > 3 * 86400  ? std::pair(86400.0, "d")
                            : seconds > 3 * 3600 ? std::pair(3600.0, "h")
                            : seconds > 180      ? std::pair(60.0, "min")
                                                 : std::pair(1.0, "s");
  double pace = 1;
  for (int turn = 0; pace * 7 < seconds / unit; ++turn) pace *= turn % 3 == 1 ? 2.5 : 2;
  for (int tick = 0; tick * pace * unit <= seconds; ++tick) {
    svg += Label("x", canvas.X(tick * pace * unit), canvas.bottom + 16,
                 fmt::format("{:g} {}", tick * pace, name));
  }
  return svg;
}

std::string Forecast(const Canvas& canvas, const RankCurve& curve,
                     const Marks::Forecast& forecast) {
  const auto from = std::ranges::min_element(curve.samples, {}, [&](const Sample& sample) {
    return std::abs(sample.time - forecast.time);
  });
  const Bytes used = canvas.Total(from->point);
  const Bytes room = std::max<Bytes>(forecast.limit - used, 1);
  // As much of the line as stays inside the plot.
  const double share = std::clamp(
      std::min((canvas.axes.seconds - forecast.time) / std::max(forecast.seconds_to_limit, 1e-3),
               static_cast<double>(canvas.axes.top - used) / static_cast<double>(room)),
      0.0, 1.0);
  const double x = canvas.X(forecast.time);
  return Line("forecast", x, canvas.Y(used),
              canvas.X(forecast.time + share * forecast.seconds_to_limit),
              canvas.Y(used + static_cast<Bytes>(share * static_cast<double>(room)))) +
         fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5"/>)", x, canvas.Y(used));
}

std::string Ticks(const char* kind, const Canvas& canvas, const std::vector<double>& times,
                  double foot) {
  std::string svg;
  double drawn_at = -1;
  for (const double time : times) {
    const double x = std::round(canvas.X(time));
    if (x != std::exchange(drawn_at, x)) svg += Line(kind, x, foot - 7, x, foot);
  }
  return svg;
}

}  // namespace

std::string PlotRank(const RankCurve& curve, const Axes& axes, const Marks& marks) {
  constexpr size_t kMostFullRestarts = 40;
  const Canvas canvas{axes, 62, 540, 8, 176};
  std::string svg =
      R"(<svg viewBox="0 0 560 198" role="img">)" + Grid(canvas) + Areas(canvas, curve.samples);
  double drawn_at = -1;
  for (const double time : marks.restarts) {
    const double x = std::round(canvas.X(time));
    // Many would hide the curve, so they become ticks.
    if (x != std::exchange(drawn_at, x))
      svg += Line("restart", x, canvas.top, x,
                  marks.restarts.size() > kMostFullRestarts ? canvas.top + 5 : canvas.bottom);
  }
  svg += Ticks("save", canvas, marks.saves, canvas.bottom) +
         Ticks("renewal", canvas, marks.renewals, canvas.top + 7);
  if (const Bytes budget = BudgetOf(canvas, curve); budget > 0 && budget <= axes.top) {
    svg += Line("budget", canvas.left, canvas.Y(budget), canvas.right, canvas.Y(budget)) +
           Label("budget", canvas.left + 4, canvas.Y(budget) - 4, "budget " + FormatSize(budget));
  }
  for (size_t at = 0; at < std::min(marks.forecasts.size(), kMostFullRestarts); ++at)
    svg += Forecast(canvas, curve, marks.forecasts[at]);
  return svg + "</svg>";
}

std::string PlotThumbnail(const RankCurve& curve, const Axes& axes) {
  constexpr size_t kMostPoints = 32;
  const Canvas canvas{axes, 0, 63, 0, 32};
  std::vector<Sample> peaks;
  const size_t stride = curve.samples.size() / kMostPoints + 1;
  for (size_t at = 0; at < curve.samples.size(); at += stride) {
    const auto part =
        std::span(curve.samples).subspan(at, std::min(stride, curve.samples.size() - at));
    peaks.push_back(std::ranges::max(
        part, {}, [&](const Sample& sample) { return canvas.Total(sample.point); }));
  }
  const Bytes budget = BudgetOf(canvas, curve);
  return R"(<svg viewBox="0 0 64 32">)" + Areas(canvas, peaks) +
         (budget > 0 && budget <= axes.top
              ? Line("budget", 0, canvas.Y(budget), 64, canvas.Y(budget))
              : "") +
         "</svg>";
}

}  // namespace rankrun
