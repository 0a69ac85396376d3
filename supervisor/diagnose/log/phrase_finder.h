#pragma once

#include <cstdint>
#include <string_view>

#include <vector>

namespace rankrun {

// Looks for hundreds of phrases at once, in about a nanosecond for each byte of the text.
class PhraseFinder {
 public:
  static constexpr size_t kShortest = sizeof(uint64_t);

  struct Found {
    size_t phrase = SIZE_MAX;
    size_t at = 0;
  };

  // Shorter phrases are never found.
  explicit PhraseFinder(std::vector<std::string_view> phrases);

  // Of those that the text has, the first in the list.
  Found Find(std::string_view text) const;

 private:
  static constexpr uint16_t kNone = UINT16_MAX;

  std::vector<std::string_view> phrases_;
  // Chains of the phrases whose first bytes have one hash.
  std::vector<uint16_t> first_;
  std::vector<uint16_t> next_;
};

}  // namespace rankrun
