#pragma once

// What one line of a log is: who wrote it, and whether it may bear on a failure.

#include <compare>
#include <string_view>

#include <optional>
#include <string>

namespace rankrun {

inline constexpr int kLargestRank = 1'000'000;

// As far as the labels in front of a line show. -1 is unknown.
struct Speaker {
  int task = -1;  // srun's number, or one made from the name of a host or a worker
  int local_rank = -1;
  int rank = -1;

  auto operator<=>(const Speaker&) const = default;
};

// A line that has several counts as the first in this order.
enum class Mark {
  kTraceback,
  kFrame,
  kChain,
  kSpawnedRaised,
  kIgnoredNext,
  kRefusal,  // of Python or argparse to start the script
  kDumpSignal,
  kNativeError,
  kNativeWarning,
  kAssertion,
  kLauncherStarts,
  kWorldSize,
  kProcessStopped,
  kTorchrunFailure,
  kSummaryField,
  kOtherExit,
  kStop,
  kRankrun,
  kSuspect,  // a known failure's words, wherever they stand
  kNone
};

struct LogLine {
  Speaker by;
  std::string_view text;  // without those labels
  Mark mark = Mark::kNone;
  size_t mark_at = 0;
};

std::string WithoutEscapes(std::string_view text);
// Takes off srun's label, the tags of --tee and of PyTorch, timestamps and the like.
void TakeLabels(std::string_view& text, Speaker& by);
// Where PyTorch's tag of another rank breaks into it.
size_t FindRankTag(std::string_view text);
LogLine Marked(Speaker by, std::string_view text);

// The number directly after the first `before`.
std::optional<int> NumberIn(std::string_view text, std::string_view before);
// Whether it begins as an exception's last line does. If `is_expected`, any name will do.
bool NamesException(std::string_view text, bool is_expected);

}  // namespace rankrun
