#include "supervisor/diagnose/log/error_collector.h"

#include "base/result.h"
#include "base/text.h"

namespace rankrun {

namespace {

using Weight = LoggedError::Weight;

constexpr size_t kMostSpeakers = 8192;
constexpr size_t kLongestErrorLine = 2 * kKiB;
constexpr size_t kLongestError = 24 * kKiB;
// Past the first only messages are kept, and past the second nothing.
constexpr size_t kRoomForFrames = 12 * kMiB;
constexpr size_t kRoomForErrors = 20 * kMiB;
constexpr size_t kCostOfError = 600;
constexpr int kMostStrangers = 50;
constexpr int kMostMessageLines = 16;

// The lines of a message after its first have no tag, and look like any other output.
constexpr std::string_view kSequels[] = {
    "CUDA kernel errors", "For debugging", "Compile with", "Search for",  "nccl", "Last error",
    "Exception raised",   "frame #",       "Parameter",    "Device-side", "\t",   "If you",
    "making sure",        "This error"};

// Also the box that the package rich draws around a traceback.
bool IsIndented(std::string_view text) {
  return text.empty() || text.starts_with("  ") || text.starts_with("\xe2\x94") ||
         text.starts_with("\xe2\x95");
}

// Python writes an exception's name and its message apart, so another rank may break in between.
std::string_view MessageInMixedLine(std::string_view text) {
  if (!IsIndented(text)) return text.starts_with(": ") || Contains(text, "Error") ? text : "";
  const size_t end = text.find("Error: ");
  if (end == std::string_view::npos || Contains(text, "except ")) return {};
  return text.substr(text.find_last_of(" ()^\"'", end) + 1);
}

// `so_far` is from what came before the traceback.
Weight WeightByOutermost(std::string_view frame, bool has_header, Weight so_far) {
  if (frame.ends_with("in _run_finalizers")) return Weight::kIgnored;
  if (!has_header && so_far == Weight::kIgnored) return so_far;
  if (frame.ends_with("in _run_module_as_main") && has_header) return Weight::kFatal;
  // A library may print what it catches while it is imported.
  const bool is_top = frame.ends_with("in <module>") && !Contains(frame, "-packages/");
  return is_top ? std::max(so_far, Weight::kFromTop) : so_far;
}

// "[Rank 3]" counts within its group, which is the job only for the first.
int RankNamedIn(std::string_view text) {
  const bool is_of_job = Contains(text, "default_pg") || Contains(text, "[PG 0 Rank") ||
                         Contains(text, "[PG ID 0 ") || !Contains(text, "[PG ");
  const int rank = is_of_job ? NumberIn(text, "Rank ").value_or(-1) : -1;
  return rank >= 0 && rank < kLargestRank && Contains(text, fmt::format("Rank {}]", rank)) ? rank
                                                                                           : -1;
}

}  // namespace

bool ErrorCollector::Add(const LogLine& line, int64_t number, int64_t progress) {
  const bool begins = line.mark <= Mark::kNativeWarning || NamesException(line.text, false);
  if (!begins && number > active_until_) return false;
  auto found = streams_.find(line.by);
  if (found == streams_.end() && (!begins || streams_.size() >= kMostSpeakers)) return false;
  if (found == streams_.end()) found = streams_.try_emplace(line.by).first;
  Stream& stream = found->second;
  const LogPlace place{{.line = number}, progress};
  bool is_taken = true;
  if (line.mark == Mark::kNativeError || line.mark == Mark::kNativeWarning) {
    // Only its first line has a tag.
    Stream& untagged = streams_[{line.by.task, line.by.local_rank}];
    LoggedError error{place, line.by,
                      line.mark == Mark::kNativeError ? Weight::kFatal : Weight::kIgnored};
    error.is_native = true;
    if (error.by.rank < 0) error.by.rank = RankNamedIn(line.text);
    Append(error.text, line.text.substr(line.mark_at - std::min<size_t>(line.mark_at, 200)));
    Keep(untagged, std::move(error));
  } else {
    stream.next.by =
        stream.next.weight == Weight::kFatal && line.by.rank < 0 ? stream.next.by : line.by;
    is_taken = line.mark != Mark::kDumpSignal && AddToTraceback(stream, line, place);
  }
  if (is_taken) active_until_ = number + 10 * kMostStrangers;
  return is_taken;
}

bool ErrorCollector::AddToTraceback(Stream& stream, const LogLine& line, LogPlace place) {
  const bool is_tagged = line.by.rank >= 0;
  switch (line.mark) {
    case Mark::kIgnoredNext:
      stream.next.weight = Weight::kIgnored;
      return true;
    case Mark::kSpawnedRaised:
      stream.next.weight = Weight::kFatal;
      stream.next.by.local_rank = std::max(NumberIn(line.text, "Process ").value_or(-1), -1);
      return true;
    case Mark::kRefusal:
      stream.next.weight = Weight::kFromTop;
      EndTraceback(stream, line.text, std::move(place));
      return true;
    case Mark::kChain:
      Reopen(stream);
      Append(stream.next.text, line.text.substr(line.mark_at));
      return true;
    case Mark::kTraceback:
      if (Contains(line.text, "Original Traceback")) Reopen(stream);
      BeginTraceback(stream, true);
      // rich draws its box, without Python's colon, for what is not caught.
      if (!Contains(line.text, "last):") && stream.next.weight == Weight::kMaybeCaught)
        stream.next.weight = Weight::kFromTop;
      stream.next.place = place;
      // Those of several ranks can be on one line.
      if (line.text.rfind("Traceback (most") > line.mark_at) BeginTraceback(stream, true);
      return true;
    case Mark::kFrame:
      AddFrame(stream, line);
      return true;
    default:
      break;
  }
  if (line.mark < Mark::kSuspect && !NamesException(line.text, false)) return false;
  const std::string_view text =
      line.text.substr(stream.open > 0 ? std::min(stream.margin, line.text.size()) : 0);
  if (stream.open > 0) {
    const bool is_message = NamesException(text, stream.has_header) ||
                            (is_tagged && stream.has_frames && !IsIndented(text) && text[0] != '[');
    const std::string_view message = is_message                   ? text
                                     : stream.next.is_interleaved ? MessageInMixedLine(text)
                                                                  : "";
    if (!message.empty()) {
      EndTraceback(stream, message, std::move(place));
      return true;
    }
    if (IsIndented(text)) {
      if (stream.keeps_source && text.starts_with("   ") && kept_bytes_ < kRoomForFrames)
        Append(stream.next.text, text);
      return true;
    }
    if (++stream.strangers > (stream.has_header ? kMostStrangers : 0)) {
      kept_bytes_ -= stream.next.text.size();
      stream.next = {};
      stream.open = 0;
    }
  }
  if (Continue(stream, line.text, is_tagged)) return true;
  if (stream.open > 0 || !NamesException(line.text, false)) return false;
  // Its traceback was cut off, or the script has printed only this.
  EndTraceback(stream, line.text, std::move(place));
  return true;
}

void ErrorCollector::BeginTraceback(Stream& stream, bool has_header) {
  if (!stream.has_header) stream.open = 0;
  stream.next.is_interleaved |= stream.open > 0;
  stream.strangers = stream.message_lines = 0;
  stream.has_header = has_header;
  if (stream.open++ > 0) return;
  stream.margin = 0;
  stream.has_frames = false;
  Append(stream.next.text, "Traceback (most recent call last):");
}

void ErrorCollector::AddFrame(Stream& stream, const LogLine& line) {
  if (stream.open == 0) BeginTraceback(stream, false);
  const std::string_view frame = line.text.substr(line.mark_at);
  LoggedError& next = stream.next;
  if (!std::exchange(stream.has_frames, true)) {
    stream.margin = next.is_interleaved ? 0 : line.mark_at;
    next.weight = WeightByOutermost(frame, stream.has_header, next.weight);
  }
  next.is_of_launcher |= Contains(frame, "/bin/torchrun\"") ||
                         Contains(frame, "/torch/distributed/run.py") ||
                         Contains(frame, "/torch/distributed/elastic/agent/") ||
                         Contains(frame, "/accelerate/commands/launch.py");
  stream.strangers = 0;
  stream.keeps_source = !next.is_interleaved;
  if (kept_bytes_ < kRoomForFrames && !(next.is_interleaved && Contains(next.text, frame)))
    Append(next.text, frame);
}

void ErrorCollector::EndTraceback(Stream& stream, std::string_view message, LogPlace place) {
  const bool has_frames = stream.open > 0 && stream.has_frames;
  stream.open = std::max(stream.open - 1, 0);
  LoggedError error = stream.open > 0 ? stream.next : std::exchange(stream.next, {});
  if (stream.open > 0) kept_bytes_ += error.text.size();
  // Only the hook for uncaught exceptions tags its lines.
  if (error.by.rank >= 0) error.weight = has_frames ? Weight::kFatal : Weight::kFromTop;
  error.place = std::move(place);
  error.place.quote.text =
      message.size() > 200 ? std::string(message.substr(0, 180)) + " ..." : message;
  Append(error.text, message);
  Keep(stream, std::move(error));
}

bool ErrorCollector::Continue(Stream& stream, std::string_view text, bool is_tagged) {
  if (stream.message_lines == 0 || stream.errors.empty()) return false;
  if (text.empty() || text.starts_with("frame #")) return true;
  const bool is_sequel =
      stream.takes_any_line || (is_tagged && text[0] != '[') ||
      std::ranges::any_of(kSequels, [&](std::string_view one) { return text.starts_with(one); });
  // A few lines of other ranks may come in between.
  stream.message_lines = std::max(stream.message_lines - (is_sequel ? 1 : 4), 0);
  stream.takes_any_line = text.starts_with("Last error");
  if (is_sequel && !text.starts_with("Exception raised")) Append(stream.errors.back().text, text);
  return is_sequel;
}

// The last error goes on in another traceback.
void ErrorCollector::Reopen(Stream& stream) {
  if (stream.open > 0 || stream.message_lines == 0 || stream.errors.empty() ||
      stream.errors.back().is_native)
    return;
  kept_bytes_ -= stream.next.text.size() + kCostOfError;
  stream.next = std::move(stream.errors.back());
  stream.errors.pop_back();
  stream.message_lines = 0;
}

void ErrorCollector::Keep(Stream& stream, LoggedError error) {
  if (error.is_native)
    error.place.quote.text = error.text.substr(0, error.text.size() - 1).substr(0, 600);
  kept_bytes_ += kCostOfError;
  // Without tags, one stream has the errors of all ranks.
  const size_t most = error.by.rank >= 0 && !error.is_native ? 4 : 4096;
  std::deque<LoggedError>& errors = stream.errors;
  errors.push_back(std::move(error));
  // What may have been caught must not push out what was fatal.
  const auto is_light = [](const LoggedError& one) { return one.weight < Weight::kFromTop; };
  constexpr ptrdiff_t kMostLight = 8;
  auto spare = errors.end();
  if (errors.size() > kMostLight && is_light(*(errors.end() - kMostLight - 1))) {
    spare = errors.end() - kMostLight - 1;
  } else if (errors.size() > most || kept_bytes_ > kRoomForErrors) {
    spare = errors.begin();
  }
  if (spare != errors.end()) {
    kept_bytes_ -= spare->text.size() + kCostOfError;
    errors.erase(spare);
  }
  stream.message_lines = kMostMessageLines;
  stream.takes_any_line = false;
}

void ErrorCollector::Append(std::string& text, std::string_view line) {
  kept_bytes_ -= text.size();
  if (kept_bytes_ < kRoomForErrors + kMiB) (text += line.substr(0, kLongestErrorLine)) += '\n';
  if (text.size() > kLongestError) {
    const size_t from = text.find('\n', kLongestError / 4);
    text.replace(from, text.find('\n', kLongestError * 2 / 3) - from, "\n  [...]");
  }
  kept_bytes_ += text.size();
}

std::vector<LoggedError> ErrorCollector::Take() {
  std::vector<LoggedError> errors;
  for (auto& [speaker, stream] : streams_) {
    // The log may end within a traceback.
    if (stream.open > 0 && stream.has_header && !stream.next.is_interleaved &&
        !stream.next.is_of_launcher &&
        (stream.next.weight == Weight::kFromTop || speaker.rank >= 0)) {
      EndTraceback(stream, kCutOff, stream.next.place);
    }
    std::ranges::move(stream.errors, std::back_inserter(errors));
  }
  for (LoggedError& error : errors)
    error.text.resize(Trim(error.text).empty() ? 0 : error.text.size() - 1);
  std::ranges::stable_sort(errors, {}, [](const LoggedError& one) { return one.place.quote.line; });
  *this = {};
  return errors;
}

}  // namespace rankrun
