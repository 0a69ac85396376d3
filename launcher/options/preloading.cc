#include "launcher/options/preloading.h"

#include "base/files.h"
#include "base/text.h"
#include "host/process/spawn.h"

namespace rankrun {

namespace {

bool IsSource(const std::string& script) {
  return !(IsFolder(script) || script.starts_with('-') || Contains(script, ".zip") ||
           script.ends_with(".pyc") || script.ends_with(".pyz"));
}

bool IsPython(std::string_view program) {
  const std::string name = BaseName(program);
  return name.starts_with("python") &&
         name.find_first_not_of("0123456789.t", 6) == std::string::npos;
}

}  // namespace

std::optional<PreloadablePython> FindPreloadablePython(const Settings& settings) {
  const std::vector<std::string>& command = settings.command;
  if (command.empty()) return std::nullopt;
  if (settings.mode != Mode::kExec) {
    const bool fits =
        settings.run_path || (!settings.no_python && (settings.module || IsSource(command[0])));
    return fits ? std::optional(PreloadablePython()) : std::nullopt;
  }

  if (IsPython(command[0])) {
    const size_t words = command.size() > 1 && command[1] == "-u" ? 2 : 1;
    const bool fits =
        command.size() > words &&
        (IsSource(command[words]) || (command[words] == "-m" && command.size() > words + 1));
    return fits ? std::optional(PreloadablePython{static_cast<int>(words)}) : std::nullopt;
  }
  const Result<std::string> program = FindProgram(command[0], settings.spec.environment);
  const std::string head = program ? ReadFile(*program, 256).value_or("") : "";
  if (!head.starts_with("#!")) return std::nullopt;
  std::vector<std::string_view> words = Words(Split(head, '\n')[0].substr(2));
  if (words.size() == 2 && BaseName(words[0]) == "env") words.erase(words.begin());
  if (words.size() != 1 || !IsPython(words[0])) return std::nullopt;
  const Result<std::string> python = FindProgram(std::string(words[0]), settings.spec.environment);
  return python ? std::optional(PreloadablePython{0, *python}) : std::nullopt;
}

}  // namespace rankrun
