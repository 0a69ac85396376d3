#include "supervisor/report/repeats.h"

#include <algorithm>
#include <cctype>

#include "base/result.h"
#include "base/text.h"

#include "supervisor/report/closing_block.h"

namespace rankrun {

namespace {

constexpr size_t kMostKindsTold = 8;

// The same lines of code and the same message but for its numbers, on whichever rank.
std::string Fingerprint(const Account& cause) {
  std::string print =
      fmt::format("{} {} {} {} ", NameOf(cause.kind), cause.exit_code, cause.known_as,
                  cause.kind == CauseKind::kNodeLost ? cause.host : "");
  for (const std::string_view line : Split(cause.traceback, '\n')) {
    const bool is_frame = line.starts_with("  File ");
    std::ranges::copy_if(line, std::back_inserter(print),
                         [&](unsigned char one) { return is_frame || std::isxdigit(one) == 0; });
  }
  return print;
}

}  // namespace

Account Repeats::ForRestart(Account cause, int attempt, const std::string& action) {
  std::string print = Fingerprint(cause);
  // Each GPU or node that fails is news.
  const auto same = std::ranges::find_if(kinds_, [&](const Failure& one) {
    return one.fingerprint == print && cause.failure_class != FailureClass::kNode;
  });
  if (same != kinds_.end()) {
    same->action = action;
    ++same->times;
  } else {
    if (kinds_.size() == kMostKindsTold) kinds_.erase(kinds_.begin() + 1);
    kinds_.push_back({cause, attempt, print, action});
  }
  if (print != latest_) {
    latest_ = std::move(print);
    latest_since_ = attempt;
    times_ = 0;
  }
  if (++times_ == 1 || cause.traceback.empty() || cause.kind == CauseKind::kHang) return cause;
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
  for (const auto& [cause, attempt, fingerprint, action, times] : kinds_) {
    if (told != nullptr && fingerprint == Fingerprint(*told) &&
        cause.failure_class != FailureClass::kNode)
      continue;
    const std::string error = ErrorLineOf(cause);
    lines.push_back({attempt == kinds_[0].attempt ? "first" : "then",
                     fmt::format("in attempt {}, {}{}{}", attempt, Headline(cause),
                                 error.empty() ? "" : ": ", error)});
    lines.push_back({"", times > 1
                             ? fmt::format("{} times in all, and after the last: {}", times, action)
                             : action});
  }
  return lines;
}

std::optional<Account> Repeats::first() const {
  return kinds_.empty() ? std::nullopt : std::optional(kinds_[0].cause);
}

}  // namespace rankrun
