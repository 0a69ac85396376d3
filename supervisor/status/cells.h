#pragma once

// How figures are shown in the table of `rankrun status`. `rank` has all of that rank's.

#include <string>

#include "base/json.h"

namespace rankrun {

inline constexpr const char* kBold = "1";
inline constexpr const char* kDim = "2";
inline constexpr const char* kRed = "31";
inline constexpr const char* kYellow = "33";

struct Cell {
  std::string text;
  const char* colour = nullptr;
};

Cell NumberCell(const Json& value, const Json& rank);
Cell HostCell(const Json& value, const Json& rank);
Cell StateCell(const Json& value, const Json& rank);
Cell PercentCell(const Json& value, const Json& rank);
Cell SizeCell(const Json& value, const Json& rank);
Cell RamCell(const Json& value, const Json& rank);
Cell VramCell(const Json& value, const Json& rank);
Cell TrendCell(const Json& value, const Json& rank);
Cell RateCell(const Json& value, const Json& rank);
Cell DelayCell(const Json& value, const Json& rank);
Cell TimeCell(const Json& value, const Json& rank);
Cell TimeLeftCell(const Json& value, const Json& rank);

// The share of a budget that is used; 0 without one.
double Fullness(const Json& used, const Json& budget);

}  // namespace rankrun
