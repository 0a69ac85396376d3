#include "host/memory/mappings.h"

#include <sys/sysmacros.h>

#include <vector>

#include "base/text.h"

namespace rankrun {

std::optional<Mapping> ParseMappingLine(std::string_view line) {
  // range permissions offset major:minor inode path
  const std::vector<std::string_view> words = Words(line);
  if (words.size() < 5 || words[0].ends_with(':')) return std::nullopt;
  const std::vector<std::string_view> numbers = Split(words[3], ':');
  const auto major = ToNumber<unsigned>(numbers.front(), 16);
  const auto minor = ToNumber<unsigned>(numbers.back(), 16);
  const auto inode = ToNumber<uint64_t>(words[4]);
  if (!major || !minor || !inode) return std::nullopt;
  return Mapping{.shared = words[1].ends_with('s'),
                 .device = makedev(*major, *minor),
                 .inode = *inode,
                 .path = words.size() > 5 ? line.substr(words[5].data() - line.data()) : ""};
}

}  // namespace rankrun
