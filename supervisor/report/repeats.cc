#include "supervisor/report/repeats.h"

#include <algorithm>
#include <cctype>

#include "base/result.h"
#include "base/text.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {

namespace {

std::string_view LastLineOf(const Cause& cause) {
  return Split(cause.traceback, '\n').back().substr(0, 300);
}

// The same lines of code and the same message but for its numbers, on whichever rank.
std::string Fingerprint(const Cause& cause) {
  std::string print = fmt::format("{} {} ", NameOf(cause.kind), cause.exit_code);
  for (const std::string_view line : Split(cause.traceback, '\n')) {
    const bool is_frame = line.starts_with("  File ");
    std::ranges::copy_if(line, std::back_inserter(print),
                         [&](unsigned char one) { return is_frame || std::isxdigit(one) == 0; });
  }
  return print;
}

}  // namespace

Cause Repeats::ForRestart(Cause cause, int attempt) {
  if (!first_) {
    first_ = cause;
    first_attempt_ = attempt;
  }
  if (std::string print = Fingerprint(cause); print != latest_) {
    latest_ = std::move(print);
    latest_since_ = attempt;
    times_ = 0;
  }
  if (++times_ == 1 || cause.traceback.empty()) return cause;
  cause.details.push_back(
      {"repeats", fmt::format("the same error as attempt {}, {} times in a row: {}", latest_since_,
                              times_, LastLineOf(cause))});
  cause.traceback.clear();
  return cause;
}

Cause Repeats::ForVerdict(Cause cause, bool has_ranks) const {
  if (!first_) return cause;
  const std::string print = Fingerprint(cause);
  if (print == latest_ && !cause.traceback.empty())
    cause.details.push_back(
        {"repeats", fmt::format("the same error ended the last {} attempts", times_ + 1)});
  if (const auto first = DescribeFirst(has_ranks); first && print != Fingerprint(*first_))
    cause.details.push_back(*first);
  return cause;
}

std::optional<Detail> Repeats::DescribeFirst(bool has_ranks) const {
  if (!first_) return std::nullopt;
  const bool has_error = !first_->traceback.empty() && first_->kind != CauseKind::kHang;
  return Detail{"first",
                fmt::format("in attempt {}, {}{}{}", first_attempt_, Headline(*first_, has_ranks),
                            has_error ? ": " : "", has_error ? LastLineOf(*first_) : "")};
}

}  // namespace rankrun
