#pragma once

#include <string>

#include "supervisor/inspect/vitals.h"

namespace rankrun {

// In Prometheus' text format. The names are public interface: see docs/inspecting.md.
std::string FormatMetrics(const JobVitals& job);

}  // namespace rankrun
