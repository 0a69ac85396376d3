#include "supervisor/diagnose/log/log_line.h"

#include <charconv>

#include <algorithm>
#include <csignal>

#include "base/text.h"
#include "supervisor/diagnose/log/phrase_finder.h"
#include "supervisor/model/known_failures.h"

namespace rankrun {

namespace {

constexpr size_t kNowhere = std::string_view::npos;

// clang-format off
constexpr std::pair<std::string_view, Mark> kMarks[] = {
    {"Traceback (most recent call last)", Mark::kTraceback},
    {"  File \"", Mark::kFrame},
    {"During handling of the above exception", Mark::kChain},
    {"The above exception was the direct cause", Mark::kChain},
    {"terminated with the following error", Mark::kSpawnedRaised},
    {"Exception ignored", Mark::kIgnoredNext},
    {"--- Logging error ---", Mark::kIgnoredNext},
    {"Exception in thread ", Mark::kIgnoredNext},
    {".py: error: ", Mark::kRefusal},
    {": can't open file '", Mark::kRefusal},
    {"Received a dump signal", Mark::kDumpSignal},
    {"what(): ", Mark::kNativeError},
    {"thread terminated with exception", Mark::kNativeError},
    {"caught collective operation timeout", Mark::kNativeError},
    {"watchdog got stuck", Mark::kNativeError},
    {"raised the following async exception", Mark::kNativeWarning},
    {"] Assertion `", Mark::kAssertion},
    {"Setting OMP_NUM_THREADS environment", Mark::kLauncherStarts},
    {"WORLD INFO DICT", Mark::kLauncherStarts},
    {"The following values were not passed to", Mark::kLauncherStarts},
    {"Initializing distributed: GLOBAL_RANK: 0,", Mark::kLauncherStarts},
    {"dist_world_size=", Mark::kWorldSize},
    {"registered. Starting with ", Mark::kWorldSize},
    {"Sending process ", Mark::kProcessStopped},
    {"Killing subprocess ", Mark::kProcessStopped},
    {"failed (exitcode: ", Mark::kTorchrunFailure},
    {"host      : ", Mark::kSummaryField},
    {"rank      : ", Mark::kSummaryField},
    {"exitcode  : ", Mark::kSummaryField},
    {"exits with return code = ", Mark::kOtherExit},
    {"Child process with PID ", Mark::kOtherExit},
    {"srun: error: ", Mark::kOtherExit},
    {" exited on signal ", Mark::kOtherExit},
    {"ssh exited with exit code ", Mark::kOtherExit},
    {"  Exit code:  ", Mark::kOtherExit},
    {"variable HYDRA_FULL_ERROR=1", Mark::kOtherExit},
    {" segmentation fault  ", Mark::kOtherExit},
    {" killed     ", Mark::kOtherExit},
    {"(core dumped)", Mark::kOtherExit},
    {" Killed   ", Mark::kOtherExit},
    {" Segmentation fault   ", Mark::kOtherExit},
    {" Aborted   ", Mark::kOtherExit},
    {" Bus error   ", Mark::kOtherExit},
    {"Fatal Python error: ", Mark::kOtherExit},
    {" CANCELLED AT ", Mark::kStop},
    {"oom-kill event", Mark::kStop},
    {"oom_kill event", Mark::kStop},
    {" death signal", Mark::kStop},
    {"Main process received SIG", Mark::kStop},
    {"] Received SIGTERM", Mark::kStop},
    {"rankrun: rank ", Mark::kRankrun},
    {"rankrun: the ", Mark::kRankrun},
    {"terminate called", Mark::kSuspect}};
// clang-format on

std::vector<std::string_view> AllPhrases() {
  std::vector<std::string_view> phrases;
  for (const auto& [phrase, mark] : kMarks) phrases.push_back(phrase);
  for (const KnownFailure& row : KnownFailures()) {
    for (std::string_view phrase : row.within.empty() ? row.phrases : decltype(row.phrases)()) {
      const size_t gap = phrase.rfind(" ... ");
      phrases.push_back(gap == kNowhere           ? phrase
                        : 2 * gap > phrase.size() ? phrase.substr(0, gap)
                                                  : phrase.substr(gap + 5));
    }
  }
  return phrases;
}

bool IsDigit(char letter) { return letter >= '0' && letter <= '9'; }
bool IsUpper(char letter) { return letter >= 'A' && letter <= 'Z'; }
bool IsLetter(char letter) { return IsUpper(letter) || (letter >= 'a' && letter <= 'z'); }

size_t Skip(std::string_view text, size_t at, const auto& test) {
  while (at < text.size() && test(text[at])) ++at;
  return at;
}

int RankIn(std::string_view digits) {
  const int number = ToNumber<int>(digits).value_or(-1);
  return number <= kLargestRank ? number : -1;
}

// Each of these gives the length of a label at the start of the text, or 0.

// " 3: " of srun --label.
size_t TaskLabel(std::string_view text, Speaker& by) {
  const size_t start = Skip(text, 0, [](char letter) { return letter == ' '; });
  const size_t end = Skip(text, start, IsDigit);
  if (by.task >= 0 || by.rank >= 0 || end == start || end > 6 ||
      !(text.substr(end).starts_with(": ") || text.substr(end) == ":"))
    return 0;
  by.task = RankIn(text.substr(start, end - start));
  return end + 2;
}

// "[default3]:" of --tee, and "[rank3]: " of PyTorch.
size_t RoleTag(std::string_view text, Speaker& by) {
  const size_t start = Skip(text, 1, [](char letter) { return IsLetter(letter) || letter == '_'; });
  const size_t end = Skip(text, start, IsDigit);
  if (!text.starts_with('[') || start == 1 || end == start || !text.substr(end).starts_with("]:"))
    return 0;
  const bool is_global = text.substr(1, start - 1) == "rank";
  (is_global ? by.rank : by.local_rank) = RankIn(text.substr(start, end - start));
  return end + (is_global && text.substr(end).starts_with("]: ") ? 3 : 2);
}

// "2025-04-01T07:45:48.123Z ", or the like in brackets.
size_t Timestamp(std::string_view text, Speaker& /*by*/) {
  const size_t start = text.starts_with('[') ? 1 : 0;
  if (text.size() < start + 8 || !IsDigit(text[start])) return 0;
  const size_t colon = Skip(text, start, [](char letter) {
    return IsDigit(letter) || letter == '-' || letter == '/' || letter == 'T' || letter == ' ';
  });
  size_t end = Skip(text, colon, [](char letter) {
    return IsDigit(letter) || Contains(":.,+-Z", {&letter, 1});
  });
  if (end < colon + 6 || text[colon] != ':' || text[colon + 3] != ':') return 0;
  if (text.substr(end).starts_with(']')) ++end;
  return end == text.size() || text[end] == ' ' || text[end] == '\t' ? end + 1 : 0;
}

// "node1: " of pdsh, "(worker1, rank=1, pid=7) " of Ray and SkyPilot, "[1,3]<stderr>:" of mpirun.
size_t WorkerName(std::string_view text, Speaker& by) {
  if (by.task >= 0 || by.rank >= 0 || text.empty()) return 0;
  size_t end = 0;
  if (text[0] == '(' || text[0] == '[') {
    const std::string_view name = text.substr(0, text.substr(0, 100).find_first_of(")>") + 1);
    if (Contains(name, "pid=") || Contains(name, "]<std")) end = name.size() + 1;
  } else {
    const size_t colon = Skip(text, 0, [](char letter) {
      return (IsLetter(letter) && !IsUpper(letter)) || IsDigit(letter) || letter == '-' ||
             letter == '.';
    });
    if (text.substr(colon).starts_with(": ") && std::ranges::any_of(text.substr(0, colon), IsDigit))
      end = colon + 2;
  }
  if (end > 0)
    by.task = kLargestRank + 1 +
              static_cast<int>(std::hash<std::string_view>()(text.substr(0, end)) % (1 << 30));
  return end;
}

}  // namespace

std::string WithoutEscapes(std::string_view text) {
  std::string plain;
  for (size_t at = 0; (at = text.find("\x1b[")) != kNowhere;) {
    plain += text.substr(0, at);
    at = Skip(text, at + 2, [](char letter) { return letter >= ' ' && letter < '@'; });
    text.remove_prefix(std::min(at + 1, text.size()));
  }
  return plain += text;
}

void TakeLabels(std::string_view& text, Speaker& by) {
  for (size_t length = 1; length > 0 && !text.empty();) {
    length = RoleTag(text, by);
    if (length == 0) length = Timestamp(text, by);
    if (length == 0) length = TaskLabel(text, by);
    if (length == 0) length = WorkerName(text, by);
    text.remove_prefix(std::min(length, text.size()));
  }
}

size_t FindRankTag(std::string_view text) {
  for (size_t at = 0; (at = text.find("[rank", at)) != kNowhere; ++at) {
    if (Speaker by; RoleTag(text.substr(at, 16), by) > 0 && by.rank >= 0) return at;
  }
  return kNowhere;
}

LogLine Marked(Speaker by, std::string_view text) {
  static const PhraseFinder kFinder(AllPhrases());
  const auto [phrase, at] = kFinder.Find(text);
  return {by, text,
          phrase < std::size(kMarks)                         ? kMarks[phrase].second
          : text == "Killed" || text == "Segmentation fault" ? Mark::kOtherExit
          : phrase != SIZE_MAX                               ? Mark::kSuspect
                                                             : Mark::kNone,
          at};
}

std::optional<int> NumberIn(std::string_view text, std::string_view before) {
  const size_t at = text.find(before);
  int number = 0;
  if (at == kNowhere ||
      std::from_chars(text.data() + at + before.size(), text.data() + text.size(), number).ec !=
          std::errc() ||
      number == INT32_MIN)
    return std::nullopt;
  return number;
}

bool NamesException(std::string_view text, bool is_expected) {
  const size_t end = Skip(text, 0, [](char letter) {
    return IsLetter(letter) || IsDigit(letter) || letter == '_' || letter == '.';
  });
  if (end < 4 || IsDigit(text[0]) || (end < text.size() && text[end] != ':')) return false;
  const std::string_view path = text.substr(0, end);
  const std::string_view name = path.substr(path.rfind('.') + 1);
  if (name.size() > 5 && (name.ends_with("Error") || name.ends_with("Interrupt"))) return true;
  return name.ends_with("Exception") ||
         (is_expected && !name.empty() &&
          (name == "error" || name == "StopIteration" || (IsUpper(name[0]) && name != path)));
}

}  // namespace rankrun
