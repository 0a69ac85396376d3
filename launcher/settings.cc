#include "launcher/settings.h"

#include "base/text.h"

namespace rankrun {
namespace {

constexpr const char* kCommandLine = "command line";

Status Apply(const Option& option, const Given& given, Settings& settings) {
  const std::string label = given.source == kCommandLine ? option.flag() : given.source;
  if (Trim(given.value).empty() && !option.Has(Option::kMayBeEmpty)) {
    return Fail("{} is empty; {}", label,
                given.source == kCommandLine ? "is a shell variable unset?"
                                             : "give it a value or unset it");
  }
  if (const Status applied = option.apply(settings, given.value); !applied) {
    // With `--nnodes $UNSET train.py`, the script is taken for the value.
    const bool took_script = given.source == kCommandLine && given.value.ends_with(".py");
    return Fail("{}: {}{}", label, applied.error().message,
                took_script ? " (is a shell variable before the script unset?)" : "");
  }
  settings.given.push_back(given);
  return kOk;
}

std::vector<Given> Mentions(const Option& option, const CommandLine& line,
                            const Environment& environment) {
  std::vector<Given> mentions;
  for (const Flag& flag : line.flags) {
    if (flag.option != &option) continue;
    if (!option.Has(Option::kRepeats)) mentions.clear();
    mentions.push_back({std::string(option.name), flag.value, kCommandLine});
  }
  if (!mentions.empty()) return mentions;
  for (const std::string& variable : option.Variables(line.mode)) {
    if (auto value = Lookup(environment, variable)) {
      return {{std::string(option.name), std::move(*value), variable}};
    }
  }
  return {};
}

}  // namespace

Status ApplySettings(const CommandLine& line, const Environment& environment, Settings& settings) {
  settings.mode = line.mode;
  settings.command = line.command;
  settings.spec.environment = environment;
  // It goes on after an error, so that --report is known and can tell of that error.
  Status first_error = kOk;
  for (const Option& option : AllOptions()) {
    if (!option.AppliesTo(line.mode)) continue;
    for (const Given& given : Mentions(option, line, environment)) {
      Status applied = Apply(option, given, settings);
      if (first_error) first_error = std::move(applied);
    }
  }
  return first_error;
}

}  // namespace rankrun
