#include "supervisor/report/repeats.h"

#include <algorithm>
#include <cctype>

#include "base/result.h"
#include "base/text.h"

#include "supervisor/report/closing_block.h"

namespace rankrun {

namespace {

constexpr size_t kMostKindsTold = 5;

// The same lines of code and the same message but for its numbers, on whichever rank.
std::string Fingerprint(const Account& cause) {
  std::string print = fmt::format("{} {} {} ", NameOf(cause.kind), cause.exit_code, cause.known_as);
  for (const std::string_view line : Split(cause.traceback, '\n')) {
    const bool is_frame = line.starts_with("  File ");
    std::ranges::copy_if(line, std::back_inserter(print),
                         [&](unsigned char one) { return is_frame || std::isxdigit(one) == 0; });
  }
  return print;
}

}  // namespace

Account Repeats::ForRestart(Account cause, int attempt) {
  std::string print = Fingerprint(cause);
  if (std::ranges::count(kinds_, print, &Failure::fingerprint) == 0) {
    if (kinds_.size() == kMostKindsTold) kinds_.erase(kinds_.begin() + 1);
    kinds_.push_back({cause, attempt, print});
  }
  if (print != latest_) {
    latest_ = std::move(print);
    latest_since_ = attempt;
    times_ = 0;
  }
  if (++times_ == 1 || cause.traceback.empty()) return cause;
  cause.details.push_back(
      {"repeats", fmt::format("the same error as attempt {}, {} times in a row: {}", latest_since_,
                              times_, ErrorLineOf(cause))});
  cause.traceback.clear();
  return cause;
}

Account Repeats::ForVerdict(Account cause) const {
  if (Fingerprint(cause) == latest_ && !cause.traceback.empty())
    cause.details.push_back(
        {"repeats", fmt::format("the same error ended the last {} attempts", times_ + 1)});
  std::ranges::move(DescribeEarlier(&cause), std::back_inserter(cause.details));
  return cause;
}

std::vector<Detail> Repeats::DescribeEarlier(const Account* told) const {
  std::vector<Detail> lines;
  for (const auto& [cause, attempt, fingerprint] : kinds_) {
    if (told != nullptr && fingerprint == Fingerprint(*told)) continue;
    const std::string error = ErrorLineOf(cause);
    lines.push_back({attempt == kinds_[0].attempt ? "first" : "then",
                     fmt::format("in attempt {}, {}{}{}", attempt, Headline(cause),
                                 error.empty() ? "" : ": ", error)});
  }
  return lines;
}

std::optional<Account> Repeats::first() const {
  return kinds_.empty() ? std::nullopt : std::optional(kinds_[0].cause);
}

}  // namespace rankrun
