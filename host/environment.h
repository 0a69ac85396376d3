#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankrun {

using Environment = std::map<std::string, std::string, std::less<>>;

Environment CurrentEnvironment();
std::optional<std::string> Lookup(const Environment& environment, std::string_view name);
// As Lookup, but an empty variable counts as unset.
std::optional<std::string> LookupNonEmpty(const Environment& environment, std::string_view name);
// "NAME=value" entries, as execve takes them.
std::vector<std::string> ToEntries(const Environment& environment);

}  // namespace rankrun
