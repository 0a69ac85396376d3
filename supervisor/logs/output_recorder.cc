#include "supervisor/logs/output_recorder.h"

#include <fcntl.h>

#include "base/files.h"
#include "supervisor/history/output_log.h"

namespace rankrun {

namespace {

constexpr Duration kOutputPollInterval = 200ms;
constexpr size_t kLongestPrintedLine = 16 * kKiB;
constexpr std::string_view kUpOneRow = "\x1b[A";
constexpr size_t kOutputOfAllNodes = 64 * kMiB;
// An unfinished line is kept as it is once it has rested, and a progress bar now and then.
constexpr Duration kRestOfUnfinished = 2s;
constexpr Duration kOldestUnfinished = 15s;

}  // namespace

class OutputRecorder::Collector {
 public:
  Collector(std::shared_ptr<const OutputRings> rings, int slots)
      : rings_(std::move(rings)), next_(slots), settled_(slots) {}

  std::atomic<bool> is_queued = false;
  std::atomic<bool> has_more = false;

  void Collect(const Order& order, const std::string& folder) {
    order_ = order;
    for (int slot = 0; slot < std::ssize(next_); ++slot) Read(slot);
    std::erase_if(unfinished_, [&](const auto& entry) {
      const Line& line = entry.second;
      const Instant now = Clock::now();
      if (!order.is_last &&
          now < std::min(line.at + kRestOfUnfinished, line.began + kOldestUnfinished))
        return false;
      if (!line.text.empty()) finished_.push_back(line);
      return true;
    });
    Format();
    // A home may be on a server that many nodes share.
    const Duration interval = std::clamp<Duration>(100ms * order.nodes, 500ms, 10s);
    if (!records_.empty() && (order.is_last || Clock::now() >= written_at_ + interval))
      Write(folder + "/" + kOutputFile);
    has_more = !records_.empty() || !unfinished_.empty() || next_ != order.counts;
  }

 private:
  struct Line {
    int rank = 0;
    PrintedLine::Kind kind = PrintedLine::kGap;
    Instant began;
    Instant at;
    std::string text;
    bool is_redrawn = false;  // by what comes next
  };

  size_t Limit() const {
    return std::clamp<size_t>(kOutputOfAllNodes / order_.nodes, 256 * kKiB, kLargestOutput);
  }

  void Read(int slot) {
    const uint64_t count = order_.counts[slot];
    // A writer that had not filled its cell at the last look has been killed.
    const uint64_t settled = order_.is_last ? count : std::exchange(settled_[slot], count);
    uint64_t& next = next_[slot];
    next = std::min(next, count);
    const uint64_t from = std::max(next, count - std::min<uint64_t>(count, kPrintedCells));
    bool has_gap = std::exchange(next, from) < from;
    for (bool is_waiting = false; next < count && !is_waiting;) {
      // 64 KiB at a time, which stays under malloc's threshold for mmap.
      const std::vector<OutputCell> cells =
          rings_->ReadPrinted(slot, next, std::min(count, next + 1024));
      const uint64_t written = rings_->CountPrinted(slot);
      const Instant now = Clock::now();
      for (const OutputCell& cell : cells) {
        const bool is_overrun = written - next > kPrintedCells;
        const bool is_whole = cell.number == static_cast<uint32_t>(next + 1) && !is_overrun;
        is_waiting = !is_whole && !is_overrun && next >= settled;
        if (is_waiting) break;
        has_gap |= !is_whole;
        if (is_whole && std::exchange(has_gap, false)) NoteGap(slot, cell, TimeOf(cell, now));
        if (is_whole) Take(slot, cell, TimeOf(cell, now));
        ++next;
      }
      if (finished_.size() > 8192) Format();
    }
    if (has_gap) NoteGap(slot, {}, Clock::now());
    rings_->ReleasePrinted(slot, from, next);
  }

  int RankOf(int slot, pid_t pid) const {
    const auto inner = order_.inner_ranks.find(pid);
    return inner != order_.inner_ranks.end() ? inner->second : order_.first_rank + slot;
  }

  void NoteGap(int slot, const OutputCell& cell, Instant at) {
    std::erase_if(unfinished_, [&](const auto& entry) { return std::get<0>(entry.first) == slot; });
    finished_.push_back({RankOf(slot, cell.pid), PrintedLine::kGap, at, at});
  }

  void Take(int slot, const OutputCell& cell, Instant at) {
    const auto [entry, is_new] = unfinished_.try_emplace({slot, cell.pid, cell.fd});
    Line& line = entry->second;
    if (is_new)
      line = {RankOf(slot, cell.pid), cell.fd == 2 ? PrintedLine::kStderr : PrintedLine::kStdout,
              at};
    line.at = at;
    for (std::string_view rest = TextOf(cell); !rest.empty();) {
      const auto end =
          std::ranges::find_if(rest, [](char one) { return one == '\r' || one == '\n'; });
      const char ending = end != rest.end() ? *end : '\0';
      if (end != rest.begin() && std::exchange(line.is_redrawn, false)) line.text.clear();
      line.text.append(rest.begin(), end);
      rest = {end + (ending != '\0'), rest.end()};
      // A nested bar goes up a row after each drawing, and down again for the next.
      const bool goes_back_down = ending == '\n' && line.text.ends_with(kUpOneRow);
      if (goes_back_down) line.text.resize(line.text.size() - kUpOneRow.size());
      if (ending == '\r' || goes_back_down)
        line.is_redrawn = true;
      else if (ending == '\n' || line.text.size() >= kLongestPrintedLine)
        finished_.push_back(std::exchange(line, {RankOf(slot, cell.pid), line.kind, at, at}));
    }
  }

  void Format() {
    std::ranges::stable_sort(finished_, {}, &Line::at);
    const double origin = UnixTime() - ToSeconds(Clock::now().time_since_epoch());
    for (const Line& line : std::exchange(finished_, {})) {
      const auto milliseconds =
          static_cast<int64_t>((origin + ToSeconds(line.at.time_since_epoch())) * 1000);
      AppendPrinted({++number_, milliseconds, order_.attempt, line.rank, line.kind, line.text},
                    records_);
    }
    if (records_.size() > Limit()) records_ = TrimPrinted(records_, Limit() / 2);
  }

  // What a full disk does not take is tried again, and the file is then written anew.
  void Write(const std::string& path) {
    written_at_ = Clock::now();
    if (size_ + records_.size() <= Limit() && !std::exchange(is_torn_, true)) {
      const std::string text = std::string(size_ == 0 ? kOutputHeading : "") + records_;
      const Result<Fd> file = Open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
      if (file && WriteAll(file->get(), text)) return NoteWritten(size_ + text.size());
    }
    std::string text = ReadFile(path, size_).value_or("") + records_;
    text = std::string(kOutputHeading) + TrimPrinted(text, Limit() / 2);
    if (WriteFileAtomically(path, text, 0600)) NoteWritten(text.size());
  }

  void NoteWritten(size_t size) {
    size_ = size;
    is_torn_ = false;
    records_ = std::string();
  }

  std::shared_ptr<const OutputRings> rings_;
  Order order_;
  std::vector<uint64_t> next_;
  std::vector<uint64_t> settled_;
  std::map<std::tuple<int, pid_t, int>, Line> unfinished_;  // by slot, pid and descriptor
  std::vector<Line> finished_;
  std::string records_;  // that are not in the file yet
  int64_t number_ = 0;
  size_t size_ = 0;       // of its whole records
  bool is_torn_ = false;  // it may have a part of another after them
  Instant written_at_;
};

OutputRecorder::OutputRecorder(EventLoop& loop, std::shared_ptr<const OutputRings> rings, int slots,
                               Recorder& recorder, std::function<InnerRanks()> inner_ranks)
    : rings_(std::move(rings)),
      recorder_(recorder),
      inner_ranks_(std::move(inner_ranks)),
      collector_(std::make_shared<Collector>(rings_, slots)),
      order_{.counts = std::vector<uint64_t>(slots)},
      poll_(loop, [this] { Poll(); }) {}

void OutputRecorder::BeginAttempt(int number, int first_rank, int nodes) {
  order_ = {number, first_rank, std::max(nodes, 1), order_.counts};
  if (recorder_.keeps_past_run()) poll_.SetAfter(kOutputPollInterval);
}

void OutputRecorder::EndAttempt() {
  order_.is_last = true;
  if (recorder_.keeps_past_run()) Poll();
}

void OutputRecorder::Poll() {
  order_.is_last ? poll_.Cancel() : poll_.SetAfter(kOutputPollInterval);
  const bool is_queued = collector_->is_queued;
  if (is_queued && !order_.is_last) return;
  bool has_work = is_queued || collector_->has_more;
  for (int slot = 0; slot < std::ssize(order_.counts); ++slot) {
    const uint64_t count = rings_->CountPrinted(slot);
    has_work |= std::exchange(order_.counts[slot], count) != count;
  }
  if (!has_work) return;
  order_.inner_ranks = inner_ranks_();
  collector_->is_queued = true;
  const auto collect = [collector = collector_, order = order_](const std::string& folder) {
    collector->Collect(order, folder);
    collector->is_queued = false;
  };
  if (!recorder_.InPastRun(collect)) collector_->is_queued = false;
}

}  // namespace rankrun
