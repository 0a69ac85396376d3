#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace rankrun {

// A line of /proc/PID/maps, which also heads each entry of smaps.
struct Mapping {
  bool shared = false;
  uint64_t device = 0;
  uint64_t inode = 0;
  std::string_view path;
};

std::optional<Mapping> ParseMappingLine(std::string_view line);

}  // namespace rankrun
