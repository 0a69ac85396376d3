#include "supervisor/history/output_log.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/text.h"

namespace rankrun {

namespace {

// The first, and the latest.
constexpr size_t kMostAttemptsKept = 50;
constexpr size_t kRecordOverhead = 32;

// One rank's lines in one attempt.
struct Passage {
  std::vector<size_t> lines;
  size_t size = 0;
  size_t weight = 1;
};

size_t SizeOf(const PrintedLine& line) { return line.text.size() + kRecordOverhead; }

std::optional<PrintedLine> ParseRecord(std::string_view record) {
  std::array<int64_t, 4> numbers{};
  for (int64_t& number : numbers) {
    const size_t end = record.find(' ');
    number = ToNumber<int64_t>(record.substr(0, end)).value_or(-1);
    if (end == std::string_view::npos || number < 0) return std::nullopt;
    record.remove_prefix(end + 1);
  }
  if (record.size() < 2 || !Contains("oe-", record.substr(0, 1)) ||
      std::max(numbers[2], numbers[3]) > INT32_MAX)
    return std::nullopt;
  return PrintedLine{numbers[0],
                     numbers[1],
                     static_cast<int>(numbers[2]),
                     static_cast<int>(numbers[3]),
                     static_cast<PrintedLine::Kind>(record[0]),
                     record.substr(2)};
}

// Marks the lines between its start and its end as dropped, but for the last, which becomes the
// gap.
void Shorten(const Passage& passage, size_t room, std::vector<PrintedLine>& lines,
             std::vector<bool>& is_kept) {
  size_t first = 0;
  size_t end = passage.lines.size();
  size_t used = 0;
  const auto fits = [&](size_t at, size_t limit) {
    const size_t size = SizeOf(lines[passage.lines[at]]);
    return used + size <= limit && (used += size) > 0;
  };
  while (first < end && lines[passage.lines[first]].kind != PrintedLine::kGap &&
         fits(first, room / 4))
    ++first;
  while (end > first && fits(end - 1, room)) --end;
  if (first == end) return;
  for (size_t at = first; at + 1 < end; ++at) is_kept[passage.lines[at]] = false;
  lines[passage.lines[end - 1]].kind = PrintedLine::kGap;
  lines[passage.lines[end - 1]].text = {};
}

}  // namespace

void AppendPrinted(const PrintedLine& line, std::string& records) {
  for (const int64_t number :
       {line.number, line.milliseconds, int64_t{line.attempt}, int64_t{line.rank}}) {
    const fmt::format_int digits(number);
    records.append(digits.data(), digits.size()) += ' ';
  }
  records.append({static_cast<char>(line.kind), ' '}).append(line.text) += '\n';
}

std::vector<PrintedLine> ParsePrinted(std::string_view records) {
  std::vector<PrintedLine> lines;
  for (size_t end = 0; (end = records.find('\n')) != std::string_view::npos;
       records.remove_prefix(end + 1)) {
    if (const std::optional<PrintedLine> line = ParseRecord(records.substr(0, end)))
      lines.push_back(*line);
  }
  return lines;
}

Status CheckOutputVersion(std::string_view file) {
  if (file.starts_with(kOutputHeading) || kOutputHeading.starts_with(file)) return kOk;
  return Fail("it is damaged, or was written by a newer rankrun");
}

std::string TrimPrinted(std::string_view records, size_t budget) {
  std::vector<PrintedLine> lines = ParsePrinted(records);
  std::set<int> attempts;
  for (const PrintedLine& line : lines) attempts.insert(line.attempt);
  while (attempts.size() > kMostAttemptsKept) attempts.erase(std::next(attempts.begin()));
  std::map<std::pair<int, int>, Passage> by_writer;
  std::vector<bool> is_kept(lines.size());
  for (size_t at = 0; at < lines.size(); ++at) {
    is_kept[at] = attempts.contains(lines[at].attempt);
    if (!is_kept[at]) continue;
    Passage& passage = by_writer[{lines[at].attempt, lines[at].rank}];
    passage.lines.push_back(at);
    passage.size += SizeOf(lines[at]);
    // The latest attempt gets as much as all the others.
    if (lines[at].attempt == *attempts.rbegin())
      passage.weight = std::max<size_t>(attempts.size() - 1, 1);
  }
  std::vector<Passage> passages;
  size_t weights = 0;
  for (auto& [writer, passage] : by_writer)
    weights += passages.emplace_back(std::move(passage)).weight;
  std::ranges::sort(passages, {}, [](const Passage& one) { return one.size / one.weight; });
  for (const Passage& passage : passages) {
    const size_t room = std::min(passage.size, budget / weights * passage.weight);
    if (room < passage.size) Shorten(passage, room, lines, is_kept);
    budget -= room;
    weights -= passage.weight;
  }
  std::string kept;
  for (size_t at = 0; at < lines.size(); ++at) {
    if (is_kept[at]) AppendPrinted(lines[at], kept);
  }
  return kept;
}

std::string PlainText(std::string_view text) {
  std::string plain;
  for (size_t start = 0; (start = text.find("\x1b[")) != std::string_view::npos;) {
    plain += text.substr(0, start);
    const size_t last = text.find_first_not_of("0123456789;?", start + 2);
    text.remove_prefix(std::min(last, text.size() - 1) + 1);
  }
  return Printable(plain.append(text));
}

}  // namespace rankrun
