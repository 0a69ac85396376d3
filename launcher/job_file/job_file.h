#pragma once

// The file of --config. Its format is described in docs/options.md.

#include <string>
#include <vector>

#include "launcher/options/settings.h"

namespace rankrun {

inline constexpr int kJobFileVersion = 1;

struct JobFile {
  std::vector<Given> settings;  // as text for the command line's parsers; the source is FILE:LINE
  std::vector<std::string> command;
  Environment environment;
};

Result<JobFile> LoadJobFile(const std::string& path, Mode mode);
// A file that gives the same job. What came from Slurm is left out, as it is one node's.
Result<std::string> FormatJobFile(const Settings& settings);
std::string JobFileSchema();

}  // namespace rankrun
