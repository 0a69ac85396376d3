#include "base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

namespace rankrun {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

// The length of the well-formed character that starts `text`, or 0.
size_t Utf8Length(std::string_view text) {
  const auto byte = [&](size_t at) { return static_cast<unsigned char>(text[at]); };
  const unsigned lead = byte(0);
  if (lead < 0x80) return 1;
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  uint32_t code = lead & (0xff >> (length + 1));
  for (size_t at = 1; at < length; ++at) {
    if ((byte(at) & 0xc0) != 0x80) return 0;
    code = (code << 6) | (byte(at) & 0x3f);
  }
  const bool overlong = code < (length == 3 ? 0x800U : length == 4 ? 0x10000U : 0x80U);
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return overlong || surrogate || code > 0x10ffff ? 0 : length;
}

// Insertions, deletions, substitutions and swaps of neighbours.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost[a.size()][b.size()];
}

std::string Mapped(std::string_view text, int (*change)(int)) {
  std::string mapped(text);
  for (char& c : mapped) c = static_cast<char>(change(static_cast<unsigned char>(c)));
  return mapped;
}

}  // namespace

std::string_view Trim(std::string_view text) {
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string ToLower(std::string_view text) { return Mapped(text, std::tolower); }

std::string ToUpper(std::string_view text) { return Mapped(text, std::toupper); }

std::string ReplaceAll(std::string_view text, std::string_view from, std::string_view to) {
  std::string replaced;
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    replaced.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return replaced.append(text);
}

std::vector<std::string_view> Split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (size_t at = text.find(separator); at != std::string_view::npos; at = text.find(separator)) {
    pieces.push_back(text.substr(0, at));
    text.remove_prefix(at + 1);
  }
  pieces.push_back(text);
  return pieces;
}

std::vector<std::string_view> Words(std::string_view text) {
  const auto is_space = [](char c) { return c == ' ' || (c >= '\t' && c <= '\r'); };
  std::vector<std::string_view> words;
  words.reserve(std::min<size_t>(text.size() / 4, 64));
  for (size_t start = 0, end = 0; end <= text.size(); ++end) {
    if (end < text.size() && !is_space(text[end])) continue;
    if (end > start) words.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return words;
}

std::string Join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string joined;
  for (size_t at = 0; at < parts.size(); ++at) {
    if (at > 0) joined += separator;
    joined += parts[at];
  }
  return joined;
}

std::string JoinSome(const std::vector<std::string>& names, size_t total, size_t most) {
  std::vector<std::string> shown = names;
  shown.resize(std::min(names.size(), most));
  const std::string list = Join(shown, ", ");
  return total > shown.size() ? fmt::format("{} and {} more", list, total - shown.size()) : list;
}

std::string FormatRanges(const std::set<int>& numbers, size_t most) {
  std::vector<std::string> ranges;
  auto at = numbers.begin();
  while (at != numbers.end() && ranges.size() < most) {
    const int first = *at;
    int last = first;
    while (++at != numbers.end() && *at == last + 1) ++last;
    ranges.push_back(first == last ? std::to_string(first) : fmt::format("{}-{}", first, last));
  }
  const auto rest = std::distance(at, numbers.end());
  return Join(ranges, ",") + (rest > 0 ? fmt::format(" and {} more", rest) : "");
}

bool NaturalLess(std::string_view a, std::string_view b) {
  const auto take_number = [](std::string_view& text) {
    std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
    text.remove_prefix(digits.size());
    while (digits.starts_with('0')) digits.remove_prefix(1);
    return std::pair(digits.size(), digits);
  };
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  while (!a.empty() && !b.empty()) {
    if (is_digit(a[0]) && is_digit(b[0])) {
      const auto first = take_number(a);
      if (const auto second = take_number(b); first != second) return first < second;
    } else if (a[0] != b[0]) {
      return a[0] < b[0];
    } else {
      a.remove_prefix(1);
      b.remove_prefix(1);
    }
  }
  return a.size() < b.size();
}

std::string WithCommas(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

std::string Counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

std::string ToValidUtf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const size_t length = Utf8Length(text);
    valid += length == 0 ? "\xef\xbf\xbd" : text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return valid;
}

std::string EscapeUnicodeControls(std::string_view text) {
  const std::string valid = ToValidUtf8(text);
  std::string escaped;
  for (size_t at = 0; at < valid.size(); ++at) {
    const auto byte = [&](size_t offset) { return static_cast<unsigned char>(valid[at + offset]); };
    const unsigned code = byte(0) == 0xc2   ? byte(1)
                          : byte(0) == 0xe2 ? 0x2000U | (byte(1) & 0x3fU) << 6 | (byte(2) & 0x3fU)
                                            : 0;
    if ((code >= 0x80 && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
        (code >= 0x2066 && code <= 0x2069)) {
      escaped += fmt::format("\\u{:04x}", code);
      at += code < 0x100 ? 1 : 2;
    } else {
      escaped += valid[at];
    }
  }
  return escaped;
}

std::string Printable(std::string_view text) {
  std::string printable;
  for (const char c : EscapeUnicodeControls(text)) {
    if (c == '\n') {
      printable += "\\n";
    } else if (c != '\t' && std::iscntrl(static_cast<unsigned char>(c)) != 0) {
      printable += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      printable += c;
    }
  }
  return printable;
}

std::string Quoted(std::string_view text) {
  constexpr size_t kLongest = 200;
  return fmt::format(
      "'{}{}'", ReplaceAll(Printable(text.substr(0, kLongest)), kNoBreakSpace, "<no-break space>"),
      text.size() > kLongest ? "..." : "");
}

std::string ShellQuoted(std::string_view text) {
  const auto is_plain = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || Contains("_-+=/.,:@%", {&c, 1});
  };
  if (!text.empty() && std::all_of(text.begin(), text.end(), is_plain)) return std::string(text);
  return fmt::format("'{}'", ReplaceAll(text, "'", "'\\''"));
}

std::optional<std::string> ClosestMatch(std::string_view typed,
                                        const std::vector<std::string>& candidates) {
  constexpr size_t kLongestCompared = 64;
  if (typed.size() > kLongestCompared) return std::nullopt;
  std::optional<std::string> best;
  size_t best_distance = std::max<size_t>(typed.size() / 3, 1) + 1;
  for (const std::string& candidate : candidates) {
    const size_t distance = EditDistance(ToLower(typed), ToLower(candidate));
    if (distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

}  // namespace rankrun
