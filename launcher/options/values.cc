#include "launcher/options/values.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"
#include "host/net/net.h"
#include "signals/names.h"

namespace rankrun {
namespace {

// What follows "is not ...": the likely slip, or else `otherwise`.
std::string Hint(std::string_view text, const std::vector<std::string>& choices,
                 const std::string& otherwise) {
  if (const auto close = ClosestMatch(text, choices))
    return fmt::format("did you mean {}?", *close);
  return otherwise;
}

const std::vector<std::string> kRendezvousTimes = {
    "timeout",           "join_timeout",        "last_call_timeout", "close_timeout",
    "heartbeat_timeout", "keep_alive_interval", "read_timeout"};

Status CheckRendezvousValue(const std::string& key, std::string_view value) {
  if (std::ranges::count(kRendezvousTimes, key) > 0) RANKRUN_TRY(ParseTimeout(value));
  if (key == "keep_alive_max_attempt") RANKRUN_TRY(ParseInteger(value, 1, 1'000'000));
  if (key == "protocol") RANKRUN_TRY(ParseChoice(value, {"http", "https"}));
  if (key == "is_host") RANKRUN_TRY(ParseSwitch(value));
  if (key == "store_type") RANKRUN_TRY(ParseChoice(value, {"tcp", "file"}));
  return kOk;
}

// Keys that nobody knows are ignored in silence, unless they are near a known one.
std::optional<std::string> KeyMeantBy(const std::string& key) {
  std::vector<std::string> known = {"is_host",
                                    "store_type",
                                    "protocol",
                                    "etcd_prefix",
                                    "ssl_cert",
                                    "ssl_cert_key",
                                    "ca_cert",
                                    "cacert",
                                    "cert",
                                    "key",
                                    "rank",
                                    "use_libuv",
                                    "keep_alive_max_attempt"};
  known.insert(known.end(), kRendezvousTimes.begin(), kRendezvousTimes.end());
  const std::optional<std::string> close = ClosestMatch(key, known);
  return close == key ? std::nullopt : close;
}

bool TorchrunReads(const std::string& key, std::string_view backend) {
  if (backend == "static") return key == "timeout";
  return backend != "c10d" || (key != "timeout" && key != "protocol");
}

// No shell removes them from a Kubernetes args list.
std::string_view WithoutQuotes(std::string_view text) {
  text = Trim(text);
  const bool is_quoted =
      text.size() > 1 && Contains("'\"", text.substr(0, 1)) && text.back() == text[0];
  return is_quoted ? text.substr(1, text.size() - 2) : text;
}

}  // namespace

Result<int> ParseInteger(std::string_view text, int least, int most) {
  std::string_view digits = Trim(text);
  if (digits.starts_with('+')) digits.remove_prefix(1);
  const std::optional<int> number = ToNumber<int>(digits);
  if (!number || *number < least || *number > most) {
    return Fail("{} is not valid; use a whole number from {} to {}", Quoted(text), least, most);
  }
  return *number;
}

Result<bool> ParseSwitch(std::string_view text) {
  const std::string word = ToLower(Trim(text));
  if (const auto number = ToNumber<int64_t>(word)) return *number != 0;
  for (const char* yes : {"true", "t", "yes", "y", "on"}) {
    if (word == yes) return true;
  }
  for (const char* no : {"false", "f", "no", "n", "off"}) {
    if (word == no) return false;
  }
  return Fail("{} is neither on nor off; use 1 or 0", Quoted(text));
}

Result<std::string> ParseChoice(std::string_view text, const std::vector<std::string>& choices) {
  std::string word = ToLower(Trim(text));
  if (std::ranges::count(choices, word) > 0) return word;
  return Fail("{} is not a choice; {}", Quoted(text),
              Hint(word, choices, "use one of " + Join(choices, ", ")));
}

Result<int> ParseLimit(std::string_view text, int least, int most) {
  return ToNumber<int64_t>(Trim(text)) > most ? most : ParseInteger(text, least, most);
}

Result<Duration> ParseTimeout(std::string_view text) {
  return ParseDuration(ToNumber<int64_t>(Trim(text)) > 366 * 86400 ? "366d" : text);
}

Result<NodeRange> ParseNodeRange(std::string_view text) {
  const std::vector<std::string_view> ends = Split(text, ':');
  const Result<int> min = ParseInteger(ends.front(), 1, kMostNodes);
  const Result<int> max = ParseLimit(ends.back(), 1, kMostNodes);
  if (ends.size() > 2 || !min || !max || *min > *max) {
    return Fail("{} is not valid; use N or MIN:MAX, with 1 <= MIN <= MAX <= {}", Quoted(text),
                kMostNodes);
  }
  return NodeRange{*min, *max};
}

Result<RankCount> ParseRankCount(std::string_view text) {
  const std::vector<std::string> devices = {"auto", "cpu", "gpu", "xpu"};
  if (const auto device = ParseChoice(text, devices)) return RankCount{.device = *device};
  if (const auto number = ParseInteger(text, 1, kMostLocalRanks)) return RankCount{*number};
  const bool may_be_other_device =
      !text.empty() && !ClosestMatch(text, devices) &&
      std::ranges::all_of(text, [](char c) { return c >= 'a' && c <= 'z'; });
  if (may_be_other_device || text == "npu" || text == "hpu")
    return RankCount{.device = std::string(text)};
  return Fail(
      "{} is not a number of ranks; {}", Quoted(text),
      Hint(text, devices, fmt::format("use 1 to {}, auto, cpu, gpu or xpu", kMostLocalRanks)));
}

Result<std::string> ParseHost(std::string_view text) {
  std::string_view host = Trim(text);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const auto fits_a_name = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '.' || c == '-' || c == '_';
  };
  const bool is_name =
      !host.empty() && host.size() <= 253 && std::ranges::all_of(host, fits_a_name);
  if (is_name || Address::Parse(std::string(host), 0)) return std::string(host);
  return Fail("{} is not a host; give one name or address{}", Quoted(text),
              Contains(text, ":") ? ", without a port" : "");
}

Result<Endpoint> ParseEndpoint(std::string_view text) {
  const std::string_view whole = Trim(text);
  const size_t colon = whole.rfind(':');
  const bool is_bare_ipv6 = !whole.starts_with('[') && whole.find(':') != colon;
  const bool has_port = colon != std::string_view::npos && !whole.ends_with(']') && !is_bare_ipv6;
  const std::string_view host = has_port ? whole.substr(0, colon) : whole;
  if (host.empty() || whole.ends_with(':')) {
    return Fail("{} lacks its {}; is a shell variable unset?", Quoted(text),
                host.empty() ? "host" : "port");
  }
  const Result<std::string> parsed = ParseHost(host);
  if (!parsed) return Fail("{} is not an endpoint; use HOST:PORT or [IPV6]:PORT", Quoted(text));
  Endpoint endpoint{*parsed};
  if (has_port) {
    RANKRUN_ASSIGN(endpoint.port, ParseInteger(whole.substr(colon + 1), 0, 65535));
  }
  return endpoint;
}

Result<ListenAddress> ParseListenAddress(std::string_view text) {
  const Result<Endpoint> endpoint = ParseEndpoint(
      Contains(text, ":") ? std::string(text) : fmt::format("localhost:{}", Trim(text)));
  const std::string host = !endpoint                       ? ""
                           : endpoint->host == "localhost" ? "127.0.0.1"
                                                           : endpoint->host;
  if (Address::Parse(host, 0) && endpoint->port)
    return ListenAddress{host, static_cast<uint16_t>(*endpoint->port)};
  return Fail("{} is not valid; use a port, or a numeric address and a port such as 0.0.0.0:9400",
              Quoted(text));
}

Result<std::map<std::string, std::string>> ParseRendezvousConf(std::string_view text,
                                                               std::string_view backend,
                                                               std::vector<std::string>& warnings) {
  std::map<std::string, std::string> conf;
  for (const std::string_view pair : Split(WithoutQuotes(text), ',')) {
    if (Trim(pair).empty()) continue;
    const size_t equals = pair.find('=');
    const std::string key(Trim(pair.substr(0, equals)));
    const std::string_view value =
        equals == std::string_view::npos ? "" : Trim(pair.substr(equals + 1));
    if (key.empty() || value.empty()) {
      return Fail("{} is not complete; write KEY=VALUE,KEY=VALUE", Quoted(pair));
    }
    Status valid = CheckRendezvousValue(key, value);
    if (!valid && TorchrunReads(key, backend)) return Fail("{}: {}", key, valid.error().message);
    if (const auto meant = KeyMeantBy(key))
      valid = Fail("there is no such key; did you mean {}?", *meant);
    if (valid) {
      conf[key] = value;
    } else {
      warnings.push_back(
          fmt::format("--rdzv-conf {} is ignored: {}", Printable(key), valid.error().message));
    }
  }
  return conf;
}

Result<PerRank<PerStream<bool>>> ParseStreamChoice(std::string_view text) {
  PerRank<PerStream<bool>> choice;
  const std::vector<std::string_view> entries = Split(text, ',');
  for (const std::string_view entry : entries) {
    const std::vector<std::string_view> parts = Split(entry, ':');
    const Result<int> bits = ParseInteger(parts.back(), 0, 3);
    const Result<int> rank = ParseInteger(parts.front(), 0, kMostLocalRanks - 1);
    if (!bits || !rank || parts.size() > 2 || (parts.size() == 1 && entries.size() > 1)) {
      return Fail("{} is not valid; use 0, 1 (stdout), 2 (stderr) or 3 (both), or per rank 0:1,1:3",
                  Quoted(text));
    }
    (parts.size() == 1 ? choice.others : choice.exceptions[*rank]) =
        PerStream<bool>{(*bits & 1) != 0, (*bits & 2) != 0};
  }
  return choice;
}

Result<std::set<int>> ParseIntegerSet(std::string_view text, int least, int most) {
  std::set<int> numbers;
  if (Trim(text).empty()) return numbers;
  for (const std::string_view entry : Split(text, ',')) {
    const std::vector<std::string_view> ends = Split(entry, '-');
    const Result<int> first = ParseInteger(ends.front(), least, most);
    const Result<int> last = ParseInteger(ends.back(), least, most);
    if (!first || !last || *first > *last || ends.size() > 2) {
      return Fail("{} is not valid; list numbers from {} to {} with commas", Quoted(text), least,
                  most);
    }
    for (int number = *first; number <= *last; ++number) numbers.insert(number);
  }
  return numbers;
}

Result<int> ParseStopSignal(std::string_view text) {
  RANKRUN_ASSIGN(const int signal, ParseSignal(text));
  if (signal == SIGKILL || signal == SIGSTOP || signal == SIGCHLD || signal == SIGCONT) {
    return Fail("{} cannot be handled as a request to stop; leave it out", SignalName(signal));
  }
  return signal;
}

Result<double> ParsePercentage(std::string_view text) {
  const std::string_view trimmed = Trim(text);
  const double percent = trimmed.ends_with('%')
                             ? ToDecimal(Trim(trimmed.substr(0, trimmed.size() - 1))).value_or(0)
                             : 0;
  if (percent > 0 && percent <= 100) return percent / 100;
  return Fail("{} is not a percentage above 0 and up to 100; write it like 90%", Quoted(text));
}

Result<Amount> ParseAmount(std::string_view text) {
  if (Trim(text) == "0%") return Amount();
  if (Contains(text, "%")) {
    RANKRUN_ASSIGN(const double share, ParsePercentage(text));
    return Amount{.share = share};
  }
  RANKRUN_ASSIGN(const Bytes bytes, ParseSize(text));
  return Amount{bytes};
}

Result<PerRank<Amount>> ParseBudgets(std::string_view text) {
  PerRank<Amount> budgets;
  for (const std::string_view entry : Split(text, ',')) {
    const size_t colon = entry.find(':');
    RANKRUN_ASSIGN(const Amount amount, ParseAmount(entry.substr(colon + 1)));
    if (amount.share == 0 && amount.bytes < kMiB) {
      return Fail("{} is less than any rank needs; use at least 1M, or no budget", Quoted(entry));
    }
    Amount* slot = &budgets.others;
    if (colon != std::string_view::npos) {
      RANKRUN_ASSIGN(const int rank, ParseInteger(entry.substr(0, colon), 0, kMostLocalRanks - 1));
      slot = &budgets.exceptions[rank];
    }
    if (*slot) return Fail("{} gives a rank two budgets; write it like 0:60G,40G", Quoted(text));
    *slot = amount;
  }
  return budgets;
}

Result<std::vector<std::string>> ParseModules(std::string_view text) {
  std::vector<std::string> modules;
  for (const std::string_view entry : Split(text, ',')) {
    const std::string_view name = Trim(entry);
    if (name.find_first_of(" \t\n/-") != std::string_view::npos || name.ends_with(".py")) {
      return Fail("{} is not a module's name; write it as after `import`, with commas between",
                  Quoted(name));
    }
    if (!name.empty()) modules.emplace_back(name);
  }
  return modules;
}

Result<std::vector<std::string>> ParseShellWords(std::string_view text) {
  std::vector<std::string> words;
  bool is_in_word = false;
  char quote = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    const bool is_space = quote == 0 && Trim(text.substr(at, 1)).empty();
    if (!std::exchange(is_in_word, !is_space) && !is_space) words.emplace_back();
    if (is_space) continue;
    if (quote != 0 ? letter == quote : letter == '"' || letter == '\'') {
      quote = quote != 0 ? '\0' : letter;
    } else {
      const bool escapes =
          letter == '\\' && at + 1 < text.size() &&
          (quote == 0 || (quote == '"' && Contains("\"\\", text.substr(at + 1, 1))));
      words.back() += text[escapes ? ++at : at];
    }
  }
  if (quote != 0) return Fail("{} has a {} that is not closed; close it", Quoted(text), quote);
  return words;
}

std::vector<std::string> ParseSubstrings(std::string_view text) {
  std::vector<std::string> substrings(1);
  for (size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at).starts_with(",,")) {
      substrings.back() += text[at++];
    } else if (text[at] == ',') {
      substrings.emplace_back();
    } else {
      substrings.back() += text[at];
    }
  }
  std::erase(substrings, "");
  return substrings;
}

}  // namespace rankrun
