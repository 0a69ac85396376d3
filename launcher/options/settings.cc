#include "launcher/options/settings.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/job_file/job_file.h"

namespace rankrun {
namespace {

constexpr const char* kCommandLine = "command line";

const Option& OptionNamed(std::string_view name) {
  return *std::ranges::find(AllOptions(), name, &Option::name);
}

// With `--nnodes $UNSET train.py`, the script is taken for the value.
bool TookScript(const Given& given) {
  return given.source == kCommandLine && given.value.ends_with(".py");
}

// Whether the way in which nodes meet leaves this option unread, so that any value will do.
bool IsUnused(std::string_view name, const Settings& settings) {
  const bool is_static = settings.backend == "static" && !settings.standalone;
  const bool uses_master = is_static && !settings.endpoint_text;
  if (name == "rdzv-backend") return settings.standalone;
  if (name == "master-port") return !uses_master;
  if (name == "master-addr") return !uses_master || !settings.has_static_rendezvous();
  if (name == "local-addr") return settings.has_static_rendezvous();
  return name == "node-rank" && !settings.has_static_rendezvous();
}

Status Apply(const Option& option, const Given& given, Settings& settings) {
  const bool is_variable = std::ranges::count(option.Variables(settings.mode), given.source) > 0;
  const std::string label = given.source == kCommandLine ? option.flag()
                            : is_variable                ? given.source
                                          : fmt::format("{}: {}", given.source, option.name);
  if (Trim(given.value).empty() && !option.Has(Option::kMayBeEmpty)) {
    if (option.Has(Option::kEmptyIsUnset) && (is_variable || given.source == kCommandLine)) {
      settings.warnings.push_back(label +
                                  " is empty, so it is ignored; is a shell variable unset?");
      return kOk;
    }
    return Fail("{} is empty; {}", label,
                given.source == kCommandLine ? "is a shell variable unset?"
                : is_variable                ? "give it a value or unset it"
                                             : "give it a value or remove it");
  }
  if (const Status applied = option.apply(settings, given.value); !applied) {
    return Fail("{}: {}{}", label, applied.error().message,
                TookScript(given) ? " (is a shell variable before the script unset?)" : "");
  }
  settings.given.push_back(given);
  return kOk;
}

std::vector<Given> Mentions(const Option& option, const CommandLine& line,
                            const Environment& environment, const JobFile& file) {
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
  const auto in_file = std::ranges::find(file.settings, option.name, &Given::name);
  return in_file == file.settings.end() ? mentions : std::vector{*in_file};
}

Result<JobFile> JobFileOf(const CommandLine& line, const Environment& environment) {
  const std::vector<Given> paths = Mentions(OptionNamed("config"), line, environment, {});
  if (paths.empty() || Trim(paths[0].value).empty()) return JobFile();
  if (paths[0].value.ends_with(".py"))
    return Fail("--config: {} is a script; is a shell variable unset?", Quoted(paths[0].value));
  RANKRUN_ASSIGN(JobFile file, LoadJobFile(paths[0].value, line.mode));
  // A mistake in the file is one even while something else overrides it.
  for (const Given& given : file.settings) {
    Settings scratch;
    if (given.name != "report" && given.name != "log-dir")
      RANKRUN_TRY(Apply(OptionNamed(given.name), given, scratch));
  }
  return file;
}

}  // namespace

bool Settings::Has(std::string_view option) const {
  return std::ranges::count(given, option, &Given::name) > 0;
}

bool Settings::has_static_rendezvous() const {
  return backend == "static" && !standalone && (nodes.max > 1 || endpoint_text || master_port);
}

Status ApplyOption(std::string_view name, const std::string& value, const std::string& source,
                   Settings& settings) {
  return Apply(OptionNamed(name), {std::string(name), value, source}, settings);
}

Status ApplySettings(const CommandLine& line, const Environment& environment, Settings& settings) {
  settings.mode = line.mode;
  const Result<JobFile> loaded = JobFileOf(line, environment);
  const JobFile file = loaded.value_or({});
  settings.command = line.command.empty() ? file.command : line.command;
  settings.spec.environment = settings.variables_of_file = file.environment;
  settings.spec.environment.insert(environment.begin(), environment.end());
  settings.spec.environment.erase(
      "RANKRUN_CONFIG");  // a launcher inside the job would run the job again
  // It goes on after an error, so that --report is known and can tell of that error.
  Status first_error = loaded ? Status(kOk) : loaded.error();
  if (!file.command.empty() && !line.command.empty() && line.command[0].starts_with('-')) {
    first_error = Fail(
        "{} would replace the job file's script; name the script before it, or add it to the "
        "file's args",
        Quoted(line.command[0]));
  }
  std::vector<std::pair<Given, Error>> refused;
  for (const Option& option : AllOptions()) {
    if (!option.AppliesTo(line.mode)) continue;
    for (const Given& given : Mentions(option, line, environment, file)) {
      if (const Status applied = Apply(option, given, settings); !applied)
        refused.emplace_back(given, applied.error());
    }
  }
  for (const auto& [given, error] : refused) {
    if (IsUnused(given.name, settings) && !TookScript(given)) {
      settings.warnings.push_back(error.message + " (ignored, as this job does not need it)");
    } else if (first_error) {
      first_error = error;
    }
  }
  return first_error;
}

}  // namespace rankrun
