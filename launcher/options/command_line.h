#pragma once

#include <string>
#include <vector>

#include "base/result.h"
#include "launcher/options/options.h"

namespace rankrun {

struct Flag {
  const Option* option = nullptr;
  std::string value;  // "1" for a switch
};

struct CommandLine {
  Mode mode = Mode::kRun;
  std::vector<Flag> flags;
  std::vector<std::string> command;

  // The last mention of an option.
  const Flag* Find(std::string_view name) const;
};

// Splits the arguments as torchrun's argparse does. CLI11 cannot: it has no abbreviations, takes
// a flag for a missing value, and passes over unknown ones. Pure; no value is checked yet.
Result<CommandLine> ParseCommandLine(const std::vector<std::string>& arguments);

}  // namespace rankrun
