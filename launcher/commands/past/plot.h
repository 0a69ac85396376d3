#pragma once

// Memory over time, as inline SVG. The classes are styled by report_page.cc. Pure.

#include <optional>
#include <string>
#include <vector>

#include "launcher/commands/past/recorded_run.h"

namespace rankrun {

struct Axes {
  double seconds = 0;
  Bytes top = 0;  // the same for every rank, so that they compare
  bool of_vram = false;
};

struct Marks {
  struct Forecast {
    double time = 0;
    double seconds_to_limit = 0;
    Bytes limit = 0;
  };

  std::vector<double> restarts;
  std::vector<double> saves;
  std::vector<double> renewals;
  std::vector<Forecast> forecasts;
};

std::string PlotRank(const RankCurve& curve, const Axes& axes, const Marks& marks);
// Without axes, for hundreds side by side.
std::string PlotThumbnail(const RankCurve& curve, const Axes& axes);

}  // namespace rankrun
