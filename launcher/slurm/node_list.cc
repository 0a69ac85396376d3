#include "launcher/slurm/node_list.h"

#include "base/text.h"
#include "rendezvous/membership.h"

namespace rankrun {
namespace {

constexpr size_t kLongestName = 255;
using Names = std::vector<std::string>;

Error TooMany() { return Fail("it has more than {} nodes", kMostNodes); }

// What is between two brackets. The first number of a range gives the width.
Result<Names> ExpandRanges(std::string_view ranges) {
  Names numbers;
  for (const std::string_view range : Split(ranges, ',')) {
    const std::vector<std::string_view> ends = Split(range, '-');
    const auto first = ToNumber<uint64_t>(ends.front());
    const auto last = ToNumber<uint64_t>(ends.back());
    if (ends.size() > 2 || !first || !last || *first > *last ||
        ends.front().size() > kLongestName) {
      return Fail("{} is not a range", Quoted(range));
    }
    if (*last - *first >= kMostNodes - numbers.size()) return TooMany();
    for (uint64_t step = 0; step <= *last - *first; ++step) {
      numbers.push_back(fmt::format("{:0{}}", *first + step, ends.front().size()));
    }
  }
  return numbers;
}

// Takes one entry off the front of `list`.
Result<Names> TakeEntry(std::string_view& list) {
  Names names = {""};
  while (!list.empty() && list[0] != ',') {
    Names parts = {std::string(list.substr(0, list.find_first_of("[],")))};
    size_t length = parts[0].size();
    if (length == 0) {
      length = list.find(']') + 1;
      if (list[0] != '[' || length == 0) return Fail("its brackets do not match");
      RANKRUN_ASSIGN(parts, ExpandRanges(list.substr(1, length - 2)));
    }
    list.remove_prefix(length);
    if (names.size() * parts.size() > kMostNodes) return TooMany();
    if (names.back().size() + parts.back().size() > kLongestName) return Fail("a name is too long");
    Names longer;
    for (const std::string& name : names) {
      for (const std::string& part : parts) longer.push_back(name + part);
    }
    names = std::move(longer);
  }
  if (names[0].empty()) return Fail("a name is empty");
  return names;
}

}  // namespace

Result<std::vector<std::string>> ExpandNodeList(std::string_view list) {
  Names all;
  for (list = Trim(list);; list.remove_prefix(1)) {
    RANKRUN_ASSIGN(const Names names, TakeEntry(list));
    if (all.size() + names.size() > kMostNodes) return TooMany();
    all.insert(all.end(), names.begin(), names.end());
    if (list.empty()) return all;
  }
}

Result<std::vector<int>> ExpandCounts(std::string_view list) {
  std::vector<int> counts;
  for (const std::string_view entry : Split(Trim(list), ',')) {
    const size_t open = entry.find("(x");
    const bool repeats = open != std::string_view::npos && entry.ends_with(')');
    const auto count = ToNumber<uint16_t>(repeats ? entry.substr(0, open) : entry);
    const auto times =
        ToNumber<size_t>(repeats ? entry.substr(open + 2, entry.size() - open - 3) : "1");
    if (!count || times.value_or(0) == 0) return Fail("{} is not a count", Quoted(entry));
    if (*times > kMostNodes - counts.size()) return TooMany();
    counts.insert(counts.end(), *times, *count);
  }
  return counts;
}

}  // namespace rankrun
