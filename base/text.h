#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace rankrun {

inline constexpr std::string_view kNoBreakSpace = "\xc2\xa0";

std::string_view Trim(std::string_view text);
std::string ToLower(std::string_view text);
std::string ToUpper(std::string_view text);
inline bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}
std::string ReplaceAll(std::string_view text, std::string_view from, std::string_view to);
// Keeps empty pieces.
std::vector<std::string_view> Split(std::string_view text, char separator);
// The pieces between runs of white space.
std::vector<std::string_view> Words(std::string_view text);
std::string Join(const std::vector<std::string>& parts, std::string_view separator);
// "a, b, c and 5 more", where `total` counts those that are not in `names` too.
std::string JoinSome(const std::vector<std::string>& names, size_t total, size_t most = 4);

// "0-3,8". Past `most` ranges, the rest is only counted.
std::string FormatRanges(const std::set<int>& numbers, size_t most = SIZE_MAX);
// Compares runs of digits as numbers, so that node7 comes before node66.
bool NaturalLess(std::string_view a, std::string_view b);

// The whole of `text` as a number, or nothing.
template <typename Number>
std::optional<Number> ToNumber(std::string_view text, int base = 10) {
  Number number{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number, base);
  if (error != std::errc() || stop != end) return std::nullopt;
  return number;
}

// "48,113".
std::string WithCommas(int64_t number);
// "1 process", "2 processes".
std::string Counted(uint64_t count, std::string_view noun);
// Valid UTF-8: every byte that is not part of a character becomes U+FFFD.
std::string ToValidUtf8(std::string_view text);
// Valid UTF-8, with \u009b and the like for the characters beyond ASCII that a terminal obeys, or
// that reorder what is shown. That spelling is also JSON's.
std::string EscapeUnicodeControls(std::string_view text);
// One line that cannot steer a terminal: control characters are written as escapes.
std::string Printable(std::string_view text);
// Printable, shortened and in quotes: how messages cite what a user typed.
std::string Quoted(std::string_view text);
// One word for a POSIX shell.
std::string ShellQuoted(std::string_view text);
// The candidate that `typed` is probably a slip for.
std::optional<std::string> ClosestMatch(std::string_view typed,
                                        const std::vector<std::string>& candidates);

}  // namespace rankrun
