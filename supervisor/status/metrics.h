#pragma once

#include <string>

#include "supervisor/status/job_status.h"

namespace rankrun {

// In Prometheus' text format. The names are public interface: see docs/formats.md.
std::string FormatMetrics(const JobStatus& job);

}  // namespace rankrun
