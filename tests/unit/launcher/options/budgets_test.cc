#include <gmock/gmock.h>

#include "launcher/options/values.h"

namespace rankrun {
namespace {

TEST(Budgets, ArePerRankSizesOrShares) {
  const PerRank<Amount> budgets = *ParseBudgets("0:60G, 2:50%,40 gb");
  EXPECT_EQ(budgets[0].Of(0), 60 * kGiB);
  EXPECT_EQ(budgets[1].Of(0), 40 * kGiB);
  EXPECT_EQ(budgets[2].Of(8 * kGiB), 4 * kGiB);
  for (const char* text : {"40", "0", "1G,2G", "0:1G,0:2G", "x:1G", "101%", "1G,", "1,5G"}) {
    EXPECT_FALSE(ParseBudgets(text)) << text;
  }
}

}  // namespace
}  // namespace rankrun
