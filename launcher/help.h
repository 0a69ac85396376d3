#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/options.h"

namespace rankrun {

std::string HelpText(Mode mode);

// Subcommands that torchrun does not have are parsed by CLI11, whose header only this file's
// source includes.
struct CleanOptions {
  bool dry_run = false;
  bool json = false;
  bool yes = false;
  std::optional<std::string> uid;
  std::vector<std::string> keep_patterns;
  std::string help;  // to be printed instead
};

Result<CleanOptions> ParseCleanOptions(const std::vector<std::string>& arguments);

}  // namespace rankrun
