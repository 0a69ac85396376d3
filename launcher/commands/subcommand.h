#pragma once

// The command lines of subcommands that torchrun does not have. CLI11 parses them, in
// run_subcommand.cc.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/result.h"

namespace rankrun {

struct SubcommandFlag {
  std::string name;        // without dashes
  std::string value_name;  // empty for a switch
  std::string help;
  char letter = 0;
};

struct Arguments {
  std::map<std::string, std::vector<std::string>> flags;
  std::vector<std::string> operands;

  bool Has(const std::string& flag) const { return flags.contains(flag); }
  std::vector<std::string> All(const std::string& flag) const {
    return Has(flag) ? flags.at(flag) : std::vector<std::string>();
  }
  std::optional<std::string> Operand() const {
    return operands.empty() ? std::nullopt : std::optional(operands[0]);
  }
  std::optional<std::string> Last(const std::string& flag) const {
    return Has(flag) ? std::optional(flags.at(flag).back()) : std::nullopt;
  }
};

struct Subcommand {
  std::string name;
  std::string synopsis;  // after its name
  std::string summary;
  std::string description;
  std::vector<SubcommandFlag> flags;
  size_t most_operands = 0;
  // Gives the exit status. An error is one of usage.
  Result<int> (*run)(const Arguments&) = nullptr;
};

// In live/, past/ and node/, by what they are about.
Subcommand StatusSubcommand();
Subcommand StacksSubcommand();
Subcommand ProfileSubcommand();
Subcommand RestartSubcommand();
Subcommand StopSubcommand();
Subcommand HistorySubcommand();
Subcommand LogsSubcommand();
Subcommand ReportSubcommand();
Subcommand ExplainSubcommand();
Subcommand CleanSubcommand();
Subcommand DoctorSubcommand();

const std::vector<Subcommand>& AllSubcommands();
// With those that take torchrun's flags.
std::vector<std::string> SubcommandNames();
// Prints to stdout, and gives the status for having done so.
int Print(std::string_view text);

// Parses its arguments, and prints its help or runs it.
Result<int> RunSubcommand(const Subcommand& subcommand, const std::vector<std::string>& words);

}  // namespace rankrun
