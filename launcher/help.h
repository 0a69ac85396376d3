#pragma once

#include <string>
#include <vector>

#include "launcher/options.h"
#include "launcher/subcommand.h"

namespace rankrun {

std::string HelpText(Mode mode);

// Parses its arguments, and prints its help or runs it.
Result<int> RunSubcommand(const Subcommand& subcommand, const std::vector<std::string>& words);

}  // namespace rankrun
