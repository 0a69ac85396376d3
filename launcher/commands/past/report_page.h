#pragma once

#include <string>

#include "launcher/commands/past/recorded_run.h"

namespace rankrun {

// One HTML page that loads nothing and runs no script. Pure.
std::string FormatReportPage(const RecordedRun& run);

}  // namespace rankrun
