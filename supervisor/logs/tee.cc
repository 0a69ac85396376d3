#include "supervisor/logs/tee.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <system_error>

#include "base/text.h"
#include "supervisor/logs/line_framer.h"
#include "supervisor/logs/line_merger.h"

namespace rankrun {
namespace {

// How long an unfinished line waits for its end before it is shown as it is.
constexpr Duration kProgressBarDelay = 20ms;
constexpr Duration kPromptDelay = 100ms;
constexpr Duration kPartialLineDelay = 2s;

class LogFile {
 public:
  explicit LogFile(std::string path) : path_(std::move(path)) {}

  // Tries again on every write, as a full disk may get room.
  Status Write(std::string_view text) {
    if (path_.empty()) return kOk;
    if (!fd_) {
      RANKRUN_ASSIGN(fd_, Open(path_, O_WRONLY | O_CREAT | O_APPEND));
    }
    if (!WriteAll(fd_.get(), text)) return FailWithErrno("cannot write {}", path_);
    return kOk;
  }

 private:
  std::string path_;
  Fd fd_;
};

}  // namespace

class Tee::Copier {
 public:
  Copier(Console& console, std::vector<TeeSource> sources, PerStream<DuplicateFilter> filters,
         bool merges)
      : console_(console),
        filters_(std::move(filters)),
        filtered_logs_{LogFile(filters_.out.log_path), LogFile(filters_.err.log_path)} {
    PerStream<size_t> writers;
    for (TeeSource& source : sources) {
      ++writers[source.stream];
      prefixes_[source.rank] = source.prefix;
      SetNonBlocking(source.pipe.get());
      inputs_.push_back({source.stream, std::move(source.pipe), LogFile(source.log_path),
                         LineFramer(source.prefix, on_terminal_[source.stream]),
                         LineFramer(source.prefix), source.copied, source.rank});
    }
    if (merges) merger_.emplace(writers);
  }

  void Run(int finish_fd) {
    for (Input& input : inputs_) Save(input.log, "");
    for (const Stream stream : kStreams) Save(filtered_logs_[stream], "");
    while (CopyOnce(finish_fd)) {
    }
    for (Input& input : inputs_) {
      for (size_t left = kLargestPipe; left > 0 && input.pipe;) {
        const size_t got = Copy(input);
        left = got == 0 ? 0 : left - std::min(left, got);
      }
      EndLine(input);
    }
    ShowMerged(Instant::max());
  }

 private:
  static constexpr size_t kLargestPipe = 1 * kMiB;

  struct Input {
    Stream stream;
    Fd pipe;
    LogFile log;
    LineFramer for_console;
    LineFramer for_filter;
    std::atomic<Bytes>* copied;
    int rank;
    std::optional<Instant> show_partial_at;
    bool ends_in_newline = true;
  };

  bool CopyOnce(int finish_fd) {
    std::vector<pollfd> ready;
    Instant wake_at = merger_ ? merger_->next_at() : Instant::max();
    for (const Input& input : inputs_) {
      ready.push_back({.fd = input.pipe.get(), .events = POLLIN});
      wake_at = std::min(wake_at, input.show_partial_at.value_or(wake_at));
    }
    ready.push_back({.fd = finish_fd, .events = POLLIN});
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(
        std::clamp<Duration>(wake_at - Clock::now(), 0s, 1h));
    poll(ready.data(), ready.size(), static_cast<int>(wait.count()));
    for (size_t at = 0; at < inputs_.size(); ++at) {
      Input& input = inputs_[at];
      if (ready[at].revents != 0) Copy(input);
      // Only after a poll that found nothing more: the delay may have been ours.
      const bool due = input.show_partial_at && Clock::now() >= *input.show_partial_at;
      if (due && (ready[at].revents == 0 || input.for_console.holds_progress_bar())) {
        Show(input, input.for_console.Flush());
      }
    }
    ShowMerged(Clock::now());
    return ready.back().revents == 0;
  }

  size_t Copy(Input& input) {
    char chunk[64 * kKiB];
    const ssize_t got = read(input.pipe.get(), chunk, sizeof chunk);
    if (got == 0) {
      input.pipe.Reset();
      EndLine(input);
    }
    if (got <= 0) return 0;
    const std::string_view bytes(chunk, got);
    *input.copied += got;
    Save(input.log, bytes);
    Forward(input, bytes);
    return got;
  }

  void Forward(Input& input, std::string_view bytes) {
    input.ends_in_newline = bytes.ends_with('\n');
    Show(input, input.for_console.Add(bytes));
    if (input.for_console.holds_text()) {
      const Duration delay = input.for_console.holds_progress_bar() ? kProgressBarDelay
                             : on_terminal_[input.stream] || bytes.ends_with("(Pdb) ")
                                 ? kPromptDelay
                                 : kPartialLineDelay;
      input.show_partial_at =
          std::min(input.show_partial_at.value_or(Instant::max()), Clock::now() + delay);
    }
    const std::vector<std::string>& wanted = filters_[input.stream].substrings;
    if (wanted.empty()) return;
    const std::string lines = input.for_filter.Add(bytes).text;
    std::string kept;
    for (const std::string_view line : Split(lines, '\n')) {
      const std::string_view own =
          line.substr(std::min(line.size(), input.for_filter.prefix().size()));
      if (!line.empty() &&
          std::ranges::any_of(wanted, [&](auto& part) { return Contains(own, part); })) {
        kept.append(line).push_back('\n');
      }
    }
    Save(filtered_logs_[input.stream], kept);
  }

  void EndLine(Input& input) {
    if (!input.ends_in_newline) Forward(input, "\n");
  }

  void Show(Input& input, const LineFramer::Framed& framed) {
    if (framed.text.empty()) return;
    input.show_partial_at.reset();
    const std::string& prefix = input.for_console.prefix();
    if (!merger_)
      return console_.Show(input.stream, &input, prefix, framed.text, framed.continues_line);
    bool continues_line = framed.continues_line;
    for (std::string_view rest = framed.text; !rest.empty(); continues_line = false) {
      const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
      rest.remove_prefix(line.size());
      if (!continues_line && line.starts_with(prefix) && line.ends_with('\n') &&
          line.find('\r') >= line.size() - 2) {
        merger_->Add(input.rank, input.stream, line.substr(prefix.size()), Clock::now());
        continue;
      }
      // Bars and prompts are not merged.
      merger_->Release(input.rank);
      ShowMerged(Instant());
      console_.Show(input.stream, &input, prefix, line, continues_line);
    }
  }

  void ShowMerged(Instant due) {
    if (!merger_) return;
    for (const auto& [stream, text, ranks] : merger_->Take(due)) {
      const std::string prefix =
          ranks.size() == 1 ? prefixes_[*ranks.begin()] : fmt::format("[{}] ", FormatRanges(ranks));
      console_.Show(stream, &merger_, prefix, prefix + text, false);
    }
  }

  void Save(LogFile& log, std::string_view text) {
    const Status written = log.Write(text);
    if (!written && !std::exchange(warned_, true)) {
      console_.PrintMessage(written.error().message +
                            "; the job goes on, and its logs will have gaps");
    }
  }

  Console& console_;
  PerStream<DuplicateFilter> filters_;
  PerStream<LogFile> filtered_logs_;
  PerStream<bool> on_terminal_{isatty(STDOUT_FILENO) == 1, isatty(STDERR_FILENO) == 1};
  std::vector<Input> inputs_;
  std::map<int, std::string> prefixes_;  // by rank
  std::optional<LineMerger> merger_;
  bool warned_ = false;
};

Result<std::unique_ptr<Tee>> Tee::Start(Console& console, std::vector<TeeSource> sources,
                                        PerStream<DuplicateFilter> filters, bool merges) {
  std::unique_ptr<Tee> tee(new Tee());
  RANKRUN_ASSIGN(tee->finish_, MakePipe());
  try {
    tee->thread_ =
        std::thread([self = tee.get(), copier = Copier(console, std::move(sources),
                                                       std::move(filters), merges)]() mutable {
          copier.Run(self->finish_.read.get());
          self->finished_ = true;
        });
  } catch (const std::system_error& error) {
    return Fail("cannot start a thread for --tee: {}; see ulimit -u", error.what());
  }
  return tee;
}

Tee::~Tee() {
  Finish();
  if (thread_.joinable()) thread_.join();
}

void Tee::Finish() { finish_.write.Reset(); }

}  // namespace rankrun
