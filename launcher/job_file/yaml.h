#pragma once

// YAML as a plain tree of text. yaml-cpp's headers stay in yaml.cc.

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

namespace rankrun {

inline constexpr size_t kLargestYaml = 1 << 20;

struct YamlNode {
  enum class Kind { kNull, kText, kList, kMap };

  Kind kind = Kind::kNull;
  int line = 0;
  std::string text;             // as written: no number or boolean is guessed
  std::vector<YamlNode> items;  // of a map: key, value, key, value
};

// One document, in UTF-8 or UTF-16, with any line endings. Depth, size and what aliases expand to
// are limited. An error has its line as Error::number.
Result<YamlNode> ParseYaml(const std::string& bytes);
// As one scalar that reads back as the same text.
std::string YamlScalar(std::string_view text);

}  // namespace rankrun
