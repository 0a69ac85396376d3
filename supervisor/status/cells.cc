#include "supervisor/status/cells.h"

#include <cmath>
#include <tuple>

#include "base/json_fields.h"
#include "base/text.h"
#include "base/units.h"

namespace rankrun {

namespace {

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

Cell Against(const Json& used, const Json& budget) {
  if (used.is_null()) return {"-"};
  const double full = Fullness(used, budget);
  return {ShortSize(Decoded<Bytes>(used)) +
              (budget.is_null() ? "" : "/" + ShortSize(Decoded<Bytes>(budget))),
          full >= 0.9   ? kRed
          : full >= 0.8 ? kYellow
                        : nullptr};
}

}  // namespace

double Fullness(const Json& used, const Json& budget) {
  return budget.number() > 0 ? Decoded<double>(used) / *budget.number() : 0;
}

Cell NumberCell(const Json& value, const Json& /*rank*/) {
  return {value.is_null() ? "-" : std::to_string(Decoded<int64_t>(value))};
}

Cell HostCell(const Json& value, const Json& /*rank*/) {
  return {Printable(Split(Decoded<std::string>(value), '.').front())};
}

Cell StateCell(const Json& value, const Json& rank) {
  if (const auto code = rank["exit_code"].integer())
    return {fmt::format("exit {}", *code), code == 0 ? kDim : kRed};
  const auto state = Decoded<std::string>(value);
  return {Printable(state), state == "in-kernel" || state == "stopped" ? kYellow : nullptr};
}

Cell PercentCell(const Json& value, const Json& /*rank*/) {
  return {fmt::format("{:.0f}%", Decoded<double>(value))};
}

Cell SizeCell(const Json& value, const Json& /*rank*/) { return Against(value, {}); }

Cell RamCell(const Json& value, const Json& rank) {
  return Against(value, rank["ram_budget_bytes"]);
}

Cell VramCell(const Json& value, const Json& rank) {
  return Against(value, rank["vram_budget_bytes"]);
}

Cell TrendCell(const Json& value, const Json& rank) {
  if (rank["state"] == Json("exited")) return {"-"};
  const auto rate = Decoded<double>(value);
  if (rate == 0) return {"flat"};
  return {
      fmt::format("{}{}/h", rate > 0 ? "+" : "-", ShortSize(std::llround(std::abs(rate) * 3600)))};
}

Cell RateCell(const Json& value, const Json& /*rank*/) {
  const std::optional<double> rate = value.number();
  return {rate ? fmt::format("{:.{}f}/s", *rate, *rate < 10 ? 1 : 0) : "-"};
}

Cell DelayCell(const Json& value, const Json& /*rank*/) {
  const std::optional<double> share = value.number();
  return {share ? fmt::format("{:.0f}%", 100 * *share) : "-", share > 0.1 ? kYellow : nullptr};
}

Cell TimeCell(const Json& value, const Json& /*rank*/) {
  return {value.number() ? ShortTime(*value.number()) : "-"};
}

Cell TimeLeftCell(const Json& value, const Json& rank) {
  return {TimeCell(value, rank).text, value.number().value_or(3600) < 3600 ? kYellow : nullptr};
}

}  // namespace rankrun
