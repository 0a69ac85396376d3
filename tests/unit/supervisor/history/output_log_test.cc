#include "supervisor/history/output_log.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <map>

namespace rankrun {
namespace {

using Passages = std::map<std::pair<int, int>, std::vector<std::string>>;

void AddLines(int attempt, int rank, int count, std::string& records) {
  for (int at = 0; at < count; ++at)
    AppendPrinted(
        {std::ssize(records), 1, attempt, rank, PrintedLine::kStdout, fmt::format("line {}", at)},
        records);
}

Passages PassagesOf(const std::string& records) {
  Passages passages;
  for (const PrintedLine& line : ParsePrinted(records))
    passages[{line.attempt, line.rank}].emplace_back(line.kind == PrintedLine::kGap ? "gap"
                                                                                    : line.text);
  return passages;
}

TEST(OutputLog, ALongPassageKeepsItsEndsAndTakesNothingFromAShortOne) {
  std::string records;
  AddLines(0, 0, 5000, records);
  AddLines(0, 1, 20, records);
  AddLines(1, 0, 5000, records);
  for (const size_t budget : {40000, 20000}) {
    EXPECT_LE((records = TrimPrinted(records, budget)).size(), budget);
    Passages passages = PassagesOf(records);
    EXPECT_EQ(passages[std::pair(0, 1)].size(), 20);
    for (const int attempt : {0, 1}) {
      const std::vector<std::string>& lines = passages[{attempt, 0}];
      EXPECT_EQ(lines.front() + lines.back(), "line 0line 4999");
      EXPECT_EQ(std::ranges::count(lines, "gap"), 1);
    }
  }
}

TEST(OutputLog, OfManyAttemptsTheFirstAndTheLatestStay) {
  std::string records;
  for (int attempt = 0; attempt < 1000; ++attempt) AddLines(attempt, 0, 3, records);
  const Passages passages = PassagesOf(TrimPrinted(records, kMiB));
  EXPECT_EQ(passages.size(), 50);
  EXPECT_TRUE(passages.contains({0, 0}) && passages.contains({951, 0}) &&
              passages.contains({999, 0}));
}

TEST(OutputLog, Version1IsReadAndWhatIsCutShortIsNot) {
  const std::string file =
      "rankrun output 1\n1 1798286400000 2 7 e a  b\n2 5 0 0 o \nx\n3 5 0 0 o cut";
  EXPECT_TRUE(CheckOutputVersion(file));
  EXPECT_FALSE(CheckOutputVersion("rankrun output 2\n"));
  EXPECT_EQ(PassagesOf(file), (Passages{{{2, 7}, {"a  b"}}, {{0, 0}, {""}}}));
}

TEST(OutputLog, TextCannotSteerATerminal) {
  EXPECT_EQ(PlainText("\x1b[1;31mred\x1b[0m\t\x1b]0;x\a\x1b["), "red\t\\x1b]0;x\\x07");
}

}  // namespace
}  // namespace rankrun
