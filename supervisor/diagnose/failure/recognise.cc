#include "supervisor/diagnose/failure/recognise.h"

#include <csignal>

#include <csignal>

#include "base/result.h"
#include "base/text.h"
#include "supervisor/model/traceback.h"

namespace rankrun {

namespace {

using TextLines = std::vector<std::string_view>;

// A job logs errors that it gets over. So a line is taken for the reason of a death only if that
// followed at once, or if it is fatal in itself. Other recent lines are only shown.
constexpr Duration kLastBreath = 200ms;
constexpr Duration kRecent = 5s;
constexpr size_t kMostLastLines = 5;
constexpr size_t kMostLastWords = 20;

bool HasPhrase(std::string_view line, std::string_view phrase) {
  constexpr std::string_view kGap = " ... ";
  if (phrase.starts_with('^')) return line.starts_with(phrase.substr(1));
  const size_t gap = phrase.find(kGap);
  const size_t at = line.find(phrase.substr(0, gap));
  return at != std::string_view::npos &&
         (gap == std::string_view::npos ||
          HasPhrase(line.substr(at + gap), phrase.substr(gap + kGap.size())));
}

// Without frames, since the text of a source line is no evidence.
TextLines MessagesIn(std::string_view text) {
  TextLines lines = Split(text, '\n');
  std::erase_if(lines, [](std::string_view line) {
    return line.empty() || line.starts_with("   ") || line.starts_with("  File \"") ||
           line.starts_with("frame #");
  });
  return lines;
}

// With those that it names as its cause. One that was only being handled may have been harmless.
std::string_view LastExceptionOf(std::string_view traceback) {
  const size_t at = traceback.rfind("\nDuring handling of the above exception");
  return at == std::string_view::npos ? traceback : traceback.substr(at);
}

Recognition Match(std::string_view error, const TextLines& all_said) {
  const TextLines of_error = MessagesIn(error);
  for (const KnownFailure& row : KnownFailures()) {
    if (!Contains(error, row.within)) continue;
    for (const std::string_view line :
         row.role == KnownFailure::Role::kGpuFault ? all_said : of_error) {
      if (std::ranges::any_of(row.phrases, [&](auto phrase) { return HasPhrase(line, phrase); }))
        return {&row, std::string(line)};
    }
  }
  return {};
}

// A `finally` may wait for peers after the rank's own error, and so make it look like their victim.
// A missing file is what a script expects, and waits for another rank to make.
Recognition MatchException(std::string_view traceback, const TextLines& all_said) {
  const std::string_view last = LastExceptionOf(traceback);
  Recognition known = Match(last, all_said);
  if (!known.is_victim()) return known;
  Recognition before = Match(traceback.substr(0, traceback.size() - last.size()), {});
  return before.row == nullptr || before.is_victim() || before.Is("missing_file") ? known : before;
}

// "[rank3]: ", which PyTorch puts before each line of a traceback.
std::string_view WithoutRankTag(std::string_view line) {
  const size_t end = line.starts_with("[rank") ? line.find("]: ") : std::string_view::npos;
  return end < 12 ? line.substr(end + 3) : line;
}

}  // namespace

Recognition Recognise(const FailureFacts& facts) {
  TextLines all_said = MessagesIn(facts.last_words);
  std::ranges::copy(MessagesIn(facts.traceback), std::back_inserter(all_said));
  // No error announces another signal, so what came before one is chance.
  const int signal = facts.status.value_or(ExitStatus()).signal;
  if (facts.has_exception()) return MatchException(facts.traceback, all_said);
  if (signal != 0 && signal != SIGABRT) return Match({}, all_said);
  if (Contains(facts.last_words, "terminate called") || facts.is_from_log)
    return Match(facts.last_words, all_said);
  // Of loose lines, the last is the nearest to its end.
  Recognition known = Match({}, all_said);
  const TextLines lines = MessagesIn(facts.last_words);
  for (auto line = lines.rbegin(); line != lines.rend() && known.row == nullptr; ++line)
    known = Match(*line, {});
  return known;
}

Recognition Recognise(std::string_view traceback) {
  return MatchException(traceback, MessagesIn(traceback));
}

void AddLastWords(const StderrLines& lines, Instant end, FailureFacts& facts) {
  for (const StderrLine& line : lines) {
    if (line.text.starts_with(kCrashMark)) end = std::min(end, line.at);
  }
  TextLines messages;
  TextLines last;
  TextLines recent;
  std::string_view exception;
  bool is_in_traceback = false;
  bool is_fatal = false;
  for (const StderrLine& one : lines) {
    const std::string_view line = WithoutRankTag(one.text);
    if (Trim(line).empty() || line.starts_with("frame #") || line.starts_with(kCrashMark) ||
        (!recent.empty() && line == recent.back()))
      continue;
    if (!line.starts_with("   ")) messages.push_back(line);
    // Python's own status for an exception that the agent could not tell, as without descriptors.
    if (!line.starts_with(' ') && std::exchange(is_in_traceback, false) && end - one.at < kRecent &&
        facts.status.value_or(ExitStatus()).code == 1)
      exception = line;
    is_in_traceback |= line.starts_with("  File \"");
    if (Contains(line, "terminate called") && !std::exchange(is_fatal, true)) recent = last = {};
    if (is_fatal || end - one.at < kRecent) recent.push_back(line);
    if (is_fatal || (end - one.at < kLastBreath && one.at <= end + 2ms)) last.push_back(line);
  }
  // What std::terminate prints has its point first.
  const auto keep = [&](TextLines& some, size_t most) {
    if (!is_fatal)
      some.erase(some.begin(), some.end() - static_cast<ptrdiff_t>(std::min(some.size(), most)));
    some.resize(std::min(some.size(), most));
  };
  keep(last, is_fatal ? kMostLastWords : kMostLastLines);
  keep(recent, kMostLastLines);
  if (!exception.empty()) last.push_back(exception);
  const Recognition fault = Match({}, messages);
  if (fault.row != nullptr) last.insert(last.begin(), fault.line);
  facts.last_words = Join({last.begin(), last.end()}, "\n");
  facts.last_lines.clear();
  for (const std::string_view line : recent) facts.last_lines.push_back(GistOf(line));
}

std::string ErrorOf(const FailureFacts& facts) {
  if (facts.has_exception()) return ErrorLineOf(facts.traceback);
  if (const Recognition known = Recognise(facts); known.row != nullptr) return GistOf(known.line);
  const size_t at = facts.last_words.find("what():");
  return at == std::string::npos ? "" : GistOf(Split(facts.last_words.substr(at), '\n')[0]);
}

std::string GistOf(std::string_view line) {
  constexpr size_t kHead = 120;
  constexpr size_t kTail = 160;
  for (const std::string_view wrapper : {"what():", "terminated with exception:"}) {
    if (Contains(line, wrapper)) line = line.substr(line.find(wrapper) + wrapper.size());
  }
  for (line = Trim(line); line.starts_with('[') && line.find("] ") != std::string_view::npos;)
    line = Trim(line.substr(line.find("] ") + 1));
  return line.size() <= kHead + kTail
             ? std::string(line)
             : fmt::format("{} ... {}", line.substr(0, kHead), line.substr(line.size() - kTail));
}

std::optional<UnreachablePeer> FindUnreachablePeer(std::string_view traceback) {
  const auto between = [&](std::string_view before, std::string_view ends) {
    const size_t at = traceback.rfind(before);
    const std::string_view rest =
        at == std::string_view::npos ? "" : traceback.substr(at + before.size());
    return std::string(rest.substr(0, std::min<size_t>(rest.find_first_of(ends), 64)));
  };
  if (Contains(traceback, "connectFullMesh")) {
    for (const char* before : {"remote=[", "connect ["}) {
      if (std::string address = between(before, "]"); !address.empty())
        return UnreachablePeer{std::move(address)};
    }
  }
  for (const char* before : {"onnect to ", "onnecting to "}) {
    std::string address = Contains(traceback, "NCCL") ? between(before, "< ") : "";
    if (Contains(traceback, before + address + "<"))
      return UnreachablePeer{std::move(address), true};
  }
  return std::nullopt;
}

// PyTorch writes "DataLoader worker (pid 7) is killed" or "DataLoader worker (pid(s) 7, 8) exited".
bool NamesWorker(std::string_view traceback, int64_t pid) {
  return std::ranges::any_of(Split(traceback, '\n'), [&](std::string_view line) {
    return Contains(line, "DataLoader worker (pid") &&
           (Contains(line, fmt::format(" {})", pid)) || Contains(line, fmt::format(" {},", pid)));
  });
}

}  // namespace rankrun
