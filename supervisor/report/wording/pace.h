#pragma once

// The words for a job's pace, and for where its time goes.

#include "supervisor/model/profile.h"
#include "supervisor/model/progress.h"

namespace rankrun {

// What is told of a job's pace. These names are fields of JSON, and public interface.
struct PaceFigures {
  std::optional<int64_t> steps;
  std::optional<double> steps_per_second;
  std::optional<double> loader_share;
};
RANKRUN_FIELDS(PaceFigures, steps, steps_per_second, loader_share)

// No step is no reading, since some optimizers cannot be seen.
PaceFigures FiguresOf(const Pace& pace);
// "12,400 steps, 3.2 a second, 61% of the time waiting for data". Empty if nothing is known.
std::string Describe(const PaceFigures& pace);
std::string Describe(const TimeLost& found);

std::string FormatPercent(double share);
// With three digits that count.
std::string FormatStepRate(double per_second);
// The name in JSON and in tables.
const char* NameOf(Occupation occupation);
std::string VerdictOn(const Breakdown& all);
std::string AdviceOn(const Breakdown& all);

}  // namespace rankrun
