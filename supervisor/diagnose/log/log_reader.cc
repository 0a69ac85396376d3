#include "supervisor/diagnose/log/log_reader.h"

#include <array>

#include "base/text.h"
#include "supervisor/diagnose/log/launcher_lines.h"

namespace rankrun {

namespace {

constexpr size_t kMostExits = 4096;
constexpr size_t kMostRanksNoted = 65536;
constexpr size_t kMostLooseLines = 16;
constexpr int64_t kWeightOfTraining = 20;

template <typename T>
void KeepLatest(std::vector<T>& items, T item, size_t most) {
  if (items.size() >= 2 * most) items.erase(items.begin(), items.begin() + most);
  items.push_back(std::move(item));
}

// What libraries print as a job goes down, which shows nothing of whether it went on.
bool IsChatter(std::string_view text) {
  return Trim(text).size() < 4 || text.starts_with("  ") || Contains(text, "wandb") ||
         Contains(text, "NCCL") || Contains(text, ".cpp:") || Contains(text, "Warning") ||
         Contains(text, "srun:") || Contains(text, "slurmstepd") || Contains(text, "elastic") ||
         text.starts_with("frame #") || text.starts_with("==") || text.starts_with("--");
}

// It tells of steps, or of getting on in another way.
bool IsOfTraining(std::string_view text) {
  // Without their first letters, which may be capitals.
  constexpr std::string_view kWords[] = {"oss ",    "oss:",    "oss=",    "oss'",      "tep ",
                                         "tep:",    "tep=",    "poch",    "done",      "Done",
                                         "inished", "omplete", "kipping", "uccessful", "etrying"};
  return std::ranges::any_of(kWords, [&](std::string_view word) { return Contains(text, word); }) &&
         !Contains(text, "%|");
}

// Those that are only a launcher's way to tell of an exit or a signal.
void TakeVerdictsOfLaunchers(LogRun& run) {
  std::erase_if(run.errors, [&](const LoggedError& error) {
    const std::string& message = error.place.quote.text;
    const bool is_stop =
        message.starts_with("KeyboardInterrupt") || Contains(message, "SignalException");
    const bool is_exit = Contains(message, "ProcessExitedException") ||
                         (error.is_of_launcher && Contains(message, "CalledProcessError"));
    const std::string_view whole = Split(error.text, '\n').back();
    if (const auto stop = is_stop ? StopIn(message) : std::nullopt)
      run.stops.push_back({error.place, *stop});
    if (auto exit = is_exit ? ExitIn(whole) : std::nullopt) {
      exit->place = error.place;
      run.exits.push_back(std::move(*exit));
    }
    return is_stop || is_exit || Contains(message, "ChildFailedError") ||
           Contains(message, "ProcessRaisedException");
  });
  const auto line = [](const auto& one) { return one.place.quote.line; };
  std::ranges::stable_sort(run.stops, {}, line);
  std::ranges::stable_sort(run.exits, {}, line);
}

}  // namespace

void LogReader::Add(std::string_view bytes) {
  for (size_t end = 0; (end = bytes.find('\n')) != std::string_view::npos;
       bytes.remove_prefix(end + 1)) {
    AddLine(unfinished_.empty() ? bytes.substr(0, end) : unfinished_.append(bytes.substr(0, end)));
    unfinished_.clear();
    ++log_.lines;
  }
  unfinished_ += bytes;
  if (unfinished_.size() < kLongestLine) return;
  // A progress bar may never end its line.
  const size_t redrawn = unfinished_.rfind('\r');
  const size_t end = unfinished_.size() - redrawn < kLongestLine / 2 && redrawn != std::string::npos
                         ? redrawn
                         : unfinished_.size();
  AddLine(std::string_view(unfinished_).substr(0, end));
  unfinished_.erase(0, end);
}

ReadLog LogReader::Finish() {
  if (!unfinished_.empty()) Add("\n");
  EndRun();
  return std::move(log_);
}

void LogReader::AddLine(std::string_view text) {
  if (log_.lines == 0 && text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  std::string plain;
  if (text.find('\x1b') != std::string_view::npos) text = plain = WithoutEscapes(text);
  while (text.ends_with('\r') || text.ends_with(' ')) text.remove_suffix(1);
  Speaker by{.local_rank = local_rank_};
  // srun and --tee label a whole line, whatever is drawn on it or has broken into it.
  for (size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    std::string_view drawn = text.substr(0, end = text.find('\r'));
    do {
      by.rank = -1;
      TakeLabels(drawn, by);
      const std::string_view own = drawn.substr(0, FindRankTag(drawn));
      drawn.remove_prefix(own.size());
      Note(Marked(by, own));
    } while (!drawn.empty());
  }
}

LogPlace LogReader::PlaceOf(const LogLine& line) const {
  constexpr size_t kLongestQuote = 600;
  // A progress bar, or DeepSpeed's whole command, may stand before it.
  const size_t start = line.mark_at > kLongestQuote / 2 ? line.mark_at - kLongestQuote / 4 : 0;
  return {{"", log_.lines + 1, std::string(line.text.substr(start, kLongestQuote))}, progress_};
}

void LogReader::Note(const LogLine& line) {
  if (line.by.rank >= 0 && line.by != last_speaker_ && run().speakers.size() < kMostRanksNoted)
    run().speakers.insert(last_speaker_ = line.by);
  const bool is_error = errors_.Add(line, log_.lines + 1, progress_);
  if (is_error || line.mark < Mark::kSuspect) weighs_until_ = progress_ + 10 * kWentOn;
  if (is_error) return;
  const std::string_view marked = line.text.substr(line.mark_at);
  switch (line.mark) {
    case Mark::kDumpSignal:
      if (line.by.rank >= 0 && run().dumped_in_wait.size() < kMostRanksNoted &&
          NumberIn(marked, "Last enqueued NCCL work: ") >
              NumberIn(marked, "last completed NCCL work: "))
        run().dumped_in_wait.insert(line.by.rank);
      break;
    case Mark::kAssertion:
      if (run().assertions.empty() ||
          run().assertions.back().place.progress + kWentOn < progress_ ||
          run().assertions.back().by != line.by)
        KeepLatest(run().assertions, {PlaceOf(line), line.by}, kMostLooseLines);
      break;
    case Mark::kLauncherStarts:
      if (run().exits.empty() && run().stops.empty()) break;
      EndRun();
      log_.before = std::exchange(log_.last, {});
      ++log_.earlier_failures;
      break;
    case Mark::kWorldSize:
      run().world_size = std::clamp(NumberIn(marked, marked[0] == 'd' ? "=" : "with ").value_or(0),
                                    0, kLargestRank);
      break;
    case Mark::kProcessStopped:
      if (const auto pid = NumberIn(marked, "process "); pid && stopped_.size() < kMostRanksNoted)
        run().processes += stopped_.insert(*pid).second ? 1 : 0;
      break;
    case Mark::kTorchrunFailure:
    case Mark::kSummaryField:
      NoteTorchrun(line);
      break;
    case Mark::kOtherExit:
    case Mark::kStop:
      if (const std::optional<LogStop> stop = StopIn(line.text)) {
        NoteStop(*stop, line);
      } else if (std::optional<LoggedExit> exit =
                     line.mark == Mark::kOtherExit ? ExitIn(line.text) : std::nullopt) {
        NoteExit(std::move(*exit), line);
      }
      break;
    case Mark::kRankrun:
      log_.rankrun = PlaceOf(line).quote;
      if (std::optional<LoggedExit> exit = ExitIn(marked)) NoteExit(std::move(*exit), line);
      break;
    default:
      NoteOrdinary(line);
  }
}

void LogReader::NoteOrdinary(const LogLine& line) {
  // Far from any error, nothing depends on how much a line counts.
  progress_ += progress_ > weighs_until_ ? 1
               : IsChatter(line.text)    ? 0
               : IsOfTraining(line.text) ? kWeightOfTraining
                                         : 1;
  if (line.mark == Mark::kSuspect)
    KeepLatest(run().suspects, {PlaceOf(line), line.by}, kMostLooseLines);
}

void LogReader::NoteTorchrun(const LogLine& line) {
  const std::string_view marked = line.text.substr(line.mark_at);
  const auto rank_after = [&](std::string_view before) {
    return std::clamp(NumberIn(marked, before).value_or(-1), -1, kLargestRank);
  };
  if (summaries_.size() > kMostExits) summaries_.clear();
  LoggedExit& record = summaries_[line.by.task];
  if (marked.starts_with("host"))
    return (void)(record.host = Trim(marked.substr(marked.find(':') + 1, 100)));
  if (Contains(marked, "local_rank: "))
    record.of = {line.by.task, rank_after("local_rank: "),
                 marked.starts_with("rank") ? rank_after(": ") : -1};
  if (marked.starts_with("rank")) return;
  LoggedExit exit = std::exchange(record, {});
  exit.teller = LoggedExit::Teller::kTorchrun;
  exit.status = StatusOfCode(NumberIn(marked, ": ").value_or(1));
  exit.pid = NumberIn(marked, "(pid: ").value_or(0);
  exit.is_in_summary = line.mark == Mark::kSummaryField;
  if (exit.is_in_summary) {
    const auto told =
        std::find_if(run().exits.rbegin(), run().exits.rend(), [&](const LoggedExit& one) {
          return !one.is_in_summary && one.pid == exit.pid &&
                 one.status.signal == exit.status.signal;
        });
    if (told != run().exits.rend()) {
      // The records of several nodes may be interleaved.
      if (told->of.local_rank == exit.of.local_rank)
        std::tie(told->of, told->host) = std::tie(exit.of, exit.host);
      told->is_in_summary = true;
      return;
    }
    exit.was_stopped = stopped_.contains(exit.pid);
  } else if (const std::vector<std::string_view> words = Words(line.text.substr(0, line.mark_at));
             words.size() == 4) {
    exit.launcher = ToNumber<int>(words[2]).value_or(0);  // "E0101 06:39:48.227 PID api.py:984]"
  }
  run().processes += stopped_.contains(exit.pid) ? 0 : 1;
  NoteExit(std::move(exit), line);
}

void LogReader::NoteExit(LoggedExit exit, const LogLine& line) {
  exit.place = PlaceOf(line);
  exit.of.task = line.by.task;
  if (exit.teller == LoggedExit::Teller::kOuter) exit.of = line.by;
  KeepLatest(run().exits, std::move(exit), kMostExits);
}

void LogReader::NoteStop(LogStop stop, const LogLine& line) {
  KeepLatest(run().stops, {PlaceOf(line), stop}, kMostExits);
}

void LogReader::EndRun() {
  run().errors = errors_.Take();
  run().progress = progress_;
  TakeVerdictsOfLaunchers(run());
  stopped_.clear();
  last_speaker_ = {};
}

}  // namespace rankrun
