#include "base/units.h"

#include <charconv>
#include <cmath>
#include <utility>

#include "base/text.h"

namespace rankrun {
namespace {

struct Quantity {
  std::optional<double> number;
  std::string unit;  // lower case
};

Quantity SplitQuantity(std::string_view text) {
  text = Trim(text);
  const size_t last_digit = text.find_last_of("0123456789.");
  const size_t end = last_digit == std::string_view::npos ? 0 : last_digit + 1;
  return {ToDecimal(text.substr(0, end)), ToLower(Trim(text.substr(end)))};
}

std::optional<double> SecondsPer(std::string_view unit) {
  static constexpr std::pair<std::string_view, double> kUnits[] = {
      {"ms msec millisecond milliseconds", 1e-3},
      {"s sec secs second seconds", 1},
      {"m min mins minute minutes", 60},
      {"h hr hrs hour hours", 3600},
      {"d day days", 86400}};
  if (unit.empty()) return 1;
  for (const auto& [spellings, seconds] : kUnits) {
    for (const std::string_view spelling : Words(spellings)) {
      if (unit == spelling) return seconds;
    }
  }
  return std::nullopt;
}

std::optional<double> BytesPer(std::string_view unit) {
  if (unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos) return std::nullopt;
  if (!rest.empty() && rest != "b" && rest != "i" && rest != "ib") return std::nullopt;
  return std::pow(1024.0, power + 1);
}

}  // namespace

double ToSeconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

Duration FromSeconds(double seconds) {
  return std::chrono::round<Duration>(std::chrono::duration<double>(seconds));
}

double UnixTime() { return ToSeconds(std::chrono::system_clock::now().time_since_epoch()); }

std::optional<double> ToDecimal(std::string_view text) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc() || stop != end || !std::isfinite(number)) return std::nullopt;
  return number;
}

Result<Duration> ParseDuration(std::string_view text) {
  constexpr double kYear = 366 * 86400.0;
  const auto [number, unit] = SplitQuantity(text);
  const std::optional<double> scale = SecondsPer(unit);
  if (!number || !scale || *number < 0) {
    return Fail("{} is not a duration; write seconds, or use a unit as in 500ms, 10min or 2h",
                Quoted(text));
  }
  if (*number * *scale > kYear) return Fail("{} is too long; use at most 366d", Quoted(text));
  return FromSeconds(*number * *scale);
}

Result<Bytes> ParseSize(std::string_view text) {
  constexpr double kLargest = 1024.0 * 1024 * kGiB;
  const auto [number, unit] = SplitQuantity(text);
  if (number && *number >= 0 && unit.empty()) {
    if (*number == 0) return Bytes{0};
    return Fail("{} has no unit; write {}M or {}G", Quoted(text), Trim(text), Trim(text));
  }
  const std::optional<double> scale = unit.empty() ? std::nullopt : BytesPer(unit);
  if (!number || !scale || *number < 0) {
    return Fail("{} is not a size; write it like 512M, 1.5G or 40GiB", Quoted(text));
  }
  if (*number * *scale > kLargest) return Fail("{} is too large; use at most 1024T", Quoted(text));
  return static_cast<Bytes>(std::llround(*number * *scale));
}

std::string FormatDuration(Duration duration) {
  const double exact = ToSeconds(duration);
  if (exact < 0.9995) return fmt::format("{:.0f} ms", exact * 1000);
  if (exact < 59.95) return ReplaceAll(fmt::format("{:.1f} s", exact), ".0 ", " ");
  const auto pair = [](int64_t large, const char* large_unit, int64_t small, const char* unit) {
    return small == 0 ? fmt::format("{} {}", large, large_unit)
                      : fmt::format("{} {} {} {}", large, large_unit, small, unit);
  };
  const int64_t seconds = std::llround(exact);
  if (seconds < 3600) return pair(seconds / 60, "min", seconds % 60, "s");
  if (seconds < 86400) return pair(seconds / 3600, "h", seconds % 3600 / 60, "min");
  return pair(seconds / 86400, "d", seconds % 86400 / 3600, "h");
}

std::string FormatSize(Bytes size) {
  if (std::abs(size) < kKiB) return fmt::format("{} B", size);
  auto value = static_cast<double>(size);
  for (const std::string_view unit : {"KiB", "MiB", "GiB", "TiB"}) {
    value /= 1024;
    if (std::abs(value) < 1023.5 || unit == "TiB") {
      return fmt::format("{:.{}f} {}", value, std::abs(value) < 99.95 ? 1 : 0, unit);
    }
  }
  return {};
}

}  // namespace rankrun
