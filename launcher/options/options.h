#pragma once

// The one table of options. Parsing, the environment, --help and completion all read it.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace rankrun {

struct Settings;

enum class Mode { kRun, kLaunch, kExec };

struct Option {
  enum Traits : unsigned {
    kTorchrun = 1,     // torchrun has it, so it may be abbreviated
    kPet = 2,          // and reads PET_NAME
    kRanksOnly = 4,    // meaningless under `rankrun exec`
    kLaunchOnly = 8,   // only for `rankrun launch`
    kMayBeEmpty = 16,  // elsewhere an empty value is taken for an unset shell variable
    kRepeats = 32,     // each mention adds; elsewhere the last one wins
    kNoVariable = 64,  // not read from RANKRUN_NAME
    kExecOnly = 128,
    kNotInFiles = 256,
    kList = 512,           // a job file may give its parts as a list
    kMap = 1024,           // or as a map
    kMayHaveValue = 2048,  // a switch that also takes --name=value
    kEmptyIsUnset = 4096,  // as torchrun reads it
    kTakesFlags = 8192,    // so its value may start with a dash
  };

  std::string_view group;
  std::string_view name;
  std::string_view value_name;  // empty for a switch
  std::string_view help;
  unsigned traits = 0;
  Status (*apply)(Settings&, std::string_view value) = nullptr;
  char letter = 0;
  std::string_view torch_variable = {};  // read when nothing else sets the option

  bool Has(Traits trait) const { return (traits & trait) != 0; }
  bool AppliesTo(Mode mode) const;
  // Completes "--name ...", for a mode that it does not apply to.
  const char* WhyNotHere() const;
  bool is_switch() const { return value_name.empty(); }
  std::string flag() const { return "--" + std::string(name); }
  // With dashes, and with underscores if that differs.
  std::vector<std::string> Spellings() const;
  // Strongest first.
  std::vector<std::string> Variables(Mode mode) const;
  // The words that value_name lists, as in "tree|rank".
  std::vector<std::string> Choices() const;
};

std::span<const Option> AllOptions();

}  // namespace rankrun
