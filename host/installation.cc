#include "host/installation.h"

#include <sys/auxv.h>

#include <vector>

#include "base/files.h"
#include "base/text.h"
#include "host/process/command.h"
#include "host/process/spawn.h"

namespace rankrun {
namespace {

std::string ProgramFolder() { return ParentOf(ReadLink("/proc/self/exe").value_or("/")); }

// /usr/bin has a Python too, but a rankrun there must not override an activated environment.
bool IsSystemFolder(const std::string& folder) {
  return folder == "/bin" || folder == "/usr/bin" || folder == "/usr/local/bin";
}

}  // namespace

std::string PathAsInvoked() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* invoked = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  return invoked == nullptr ? ReadLink("/proc/self/exe").value_or("/") : AbsolutePath(invoked);
}

std::optional<std::string> FindSupportFile(const std::string& name) {
  const std::string folder = ProgramFolder();
  for (const std::string& root : {folder, ParentOf(folder)}) {
    std::string path = fmt::format("{}/lib/rankrun/{}", root, name);
    if (Exists(path)) return path;
  }
  return std::nullopt;
}

Result<Interpreter> FindPython(const Environment& environment) {
  if (const auto chosen = LookupNonEmpty(environment, "PYTHON_EXEC")) {
    return Interpreter{*chosen, "PYTHON_EXEC"};
  }
  const std::vector<std::string> names = {"python", "python3"};
  for (const std::string& folder : {ParentOf(PathAsInvoked()), ProgramFolder()}) {
    if (IsSystemFolder(folder)) continue;
    for (const std::string& name : names) {
      if (const auto path = FindProgram(fmt::format("{}/{}", folder, name), environment)) {
        return Interpreter{*path, "beside rankrun"};
      }
    }
  }
  // Folder by folder, so that an early python3 wins over a late python.
  const std::string folders = SearchPath(environment);
  for (const std::string_view folder : Split(folders, ':')) {
    for (const std::string& name : names) {
      if (const auto path = FindProgram(name, {{"PATH", std::string(folder)}})) {
        return Interpreter{*path, "PATH"};
      }
    }
  }
  return Error{"there is no python on PATH; activate your environment or set PYTHON_EXEC", ENOENT};
}

Result<std::string> AskPython(const std::string& code, const Environment& environment) {
  RANKRUN_ASSIGN(const Interpreter python, FindPython(environment));
  RANKRUN_ASSIGN(const std::string printed, OutputOf({python.name, "-c", code}, environment, 5min));
  return std::string(Split(Trim(printed), '\n').back());
}

}  // namespace rankrun
