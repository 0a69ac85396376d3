#include "host/environment.h"

#include <unistd.h>

namespace rankrun {

Environment CurrentEnvironment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const size_t equals = text.find('='); equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::optional<std::string> Lookup(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  if (found == environment.end()) return std::nullopt;
  return found->second;
}

std::optional<std::string> LookupNonEmpty(const Environment& environment, std::string_view name) {
  std::optional<std::string> value = Lookup(environment, name);
  return value && !value->empty() ? value : std::nullopt;
}

std::vector<std::string> ToEntries(const Environment& environment) {
  std::vector<std::string> entries;
  entries.reserve(environment.size());
  for (const auto& [name, value] : environment) {
    entries.emplace_back(name).append("=").append(value);
  }
  return entries;
}

}  // namespace rankrun
