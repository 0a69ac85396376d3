#pragma once

#include <string>
#include <vector>

#include "supervisor/status/job_status.h"

namespace rankrun {

struct Screen {
  int columns = 1000;
  int rows = 0;  // 0: no limit
  bool has_colour = false;
  bool has_unicode = false;
  bool has_sparklines = false;
};

// Columns that do not fit are left out, the least telling first. So are ranks. Pure.
std::vector<std::string> FormatStatus(const std::vector<JobStatus>& jobs, const Screen& screen);

}  // namespace rankrun
