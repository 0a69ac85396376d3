#pragma once

#include <string>
#include "supervisor/policy/detectors/findings.h"

namespace rankrun {

// The words for what grows.

// Always for an hour, so that the messages about one leak can be compared.
std::string FormatRate(double bytes_per_second);
// The `grows` line.
std::string Describe(const GrowthCause& cause, Resource resource);
// The `try` line, for a snapshot that has a cause.
std::string RemedyFor(const GrowthCause& cause, const MemorySnapshot& snapshot);

}  // namespace rankrun
