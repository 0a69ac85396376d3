#include "supervisor/history/history.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

TEST(History, AMonthStaysBoundedAndKeepsItsPeak) {
  std::vector<MemoryRow> rows;
  for (int second = 0; second < 30 * 86400; second += 10) {
    rows.push_back({1e9 + second, second / 1000, 0, {{second == 5000 ? kGiB : kMiB}}});
    if (rows.size() == 200) Thin(rows, 100);
  }
  EXPECT_LT(rows.size(), 200);
  EXPECT_EQ(rows.front().ranks[0].own, kGiB);
  for (size_t at = 1; at < rows.size(); ++at) EXPECT_LT(rows[at].time - rows[at - 1].time, 86400);
}

}  // namespace
}  // namespace rankrun
