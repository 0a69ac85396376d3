#pragma once

// Parsers for the values of options. Their errors do not name the option; the caller does.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "supervisor/model/job_spec.h"

namespace rankrun {

struct NodeRange {
  int min = 1;
  int max = 1;
};

struct Endpoint {
  std::string host;
  std::optional<int> port;
};

// A number of ranks, or the kind of device to count.
struct RankCount {
  int number = 1;
  std::string device;
};

Result<int> ParseInteger(std::string_view text, int least, int most);
Result<bool> ParseSwitch(std::string_view text);
Result<std::string> ParseChoice(std::string_view text, const std::vector<std::string>& choices);
// For torchrun's flags, in which a huge whole number means "no limit". It gives the most there is.
Result<int> ParseLimit(std::string_view text, int least, int most);
Result<Duration> ParseTimeout(std::string_view text);
Result<NodeRange> ParseNodeRange(std::string_view text);
Result<RankCount> ParseRankCount(std::string_view text);
Result<std::string> ParseHost(std::string_view text);
Result<Endpoint> ParseEndpoint(std::string_view text);
// "9400", "0.0.0.0:9400" or "[::]:9400".
Result<ListenAddress> ParseListenAddress(std::string_view text);
// A mistake that torchrun would pass over with this backend is only a warning.
Result<std::map<std::string, std::string>> ParseRendezvousConf(std::string_view text,
                                                               std::string_view backend,
                                                               std::vector<std::string>& warnings);
// "3", or "0:1,1:3": 1 is stdout, 2 stderr, 3 both.
Result<PerRank<PerStream<bool>>> ParseStreamChoice(std::string_view text);
// "1,3,10-12".
Result<std::set<int>> ParseIntegerSet(std::string_view text, int least, int most);
Result<int> ParseStopSignal(std::string_view text);
// "90%", from above 0 to 100.
Result<double> ParsePercentage(std::string_view text);
// A size or a percentage.
Result<Amount> ParseAmount(std::string_view text);
// "40G", "80%", or "0:60G,40G" for local rank 0 and the others.
Result<PerRank<Amount>> ParseBudgets(std::string_view text);
// "torch,my.data".
Result<std::vector<std::string>> ParseModules(std::string_view text);
// As a shell splits them, with quotes and backslashes, and with nothing expanded.
Result<std::vector<std::string>> ParseShellWords(std::string_view text);
// Split at commas; two commas are one that does not split.
std::vector<std::string> ParseSubstrings(std::string_view text);

}  // namespace rankrun
