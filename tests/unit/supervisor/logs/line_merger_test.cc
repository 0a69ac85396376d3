#include "supervisor/logs/line_merger.h"

#include <gmock/gmock.h>

#include "base/text.h"
#include "tests/support/property.h"

namespace rankrun {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

struct Merging {
  void Add(int rank, const char* text) { merger.Add(rank, Stream::kStdout, text, now); }
  std::vector<std::string> After(Duration time) {
    std::vector<std::string> lines;
    for (const LineMerger::Line& line : merger.Take(now += time))
      lines.push_back(FormatRanges(line.ranks) + " " + line.text);
    return lines;
  }

  LineMerger merger{{4, 4}};
  Instant now;
};

TEST(LineMerger, ALineOfAllRanksComesAtOnceAndAfterTheirOwn) {
  Merging merging;
  for (int rank = 0; rank < 4; ++rank) {
    merging.Add(rank, rank == 2 ? "mine" : "yours");
    merging.Add(rank, "ours");
  }
  EXPECT_THAT(merging.After(0s), ElementsAre("0-1,3 yours", "2 mine", "0-3 ours"));
}

TEST(LineMerger, ALineOfOneRankWaitsOnlyAMomentEvenBehindOneOfSeveral) {
  Merging merging;
  merging.Add(0, "warning");
  merging.Add(1, "warning");
  EXPECT_THAT(merging.After(1s), IsEmpty());
  merging.Add(0, "loss");
  EXPECT_THAT(merging.After(LineMerger::kMoment), ElementsAre("0-1 warning", "0 loss"));
}

TEST(LineMerger, RanksThatComeLateShareOneLine) {
  Merging merging;
  merging.Add(2, "warning");
  EXPECT_THAT(merging.After(1s), ElementsAre("2 warning"));
  for (const int rank : {0, 1}) {
    merging.Add(rank, "warning");
    EXPECT_THAT(merging.After(1s), IsEmpty());
  }
  merging.Add(3, "warning");
  EXPECT_THAT(merging.After(0s), ElementsAre("0-1,3 warning"));
}

TEST(LineMerger, NoRanksLineIsLostOrDoubledOrOutOfOrder) {
  ExpectProperty(500, [] {
    Merging merging;
    std::map<int, std::string> written;
    std::map<int, std::string> shown;
    const auto take = [&](Instant now) {
      for (const LineMerger::Line& line : merging.merger.Take(now)) {
        for (const int rank : line.ranks) shown[rank] += line.text;
      }
    };
    for (int count = Pick(0, 60); count > 0; --count) {
      const int rank = Pick(0, 3);
      const std::string text(1, static_cast<char>('a' + Pick(0, 3)));
      written[rank] += text;
      merging.Add(rank, text.c_str());
      take(merging.now += Pick(0, 3) * 60ms);
    }
    take(Instant::max());
    RC_ASSERT(shown == written);
  });
}

}  // namespace
}  // namespace rankrun
