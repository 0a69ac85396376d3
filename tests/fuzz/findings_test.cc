// What scripts/sanitize fuzz has found.

#include <gtest/gtest.h>

#include "host/memory/process_memory.h"
#include "tests/fuzz/parsers.h"

namespace rankrun {
namespace {

TEST(FuzzFindings, AHugeAmountInProcDoesNotOverflow) {
  const std::string input = "fPss: 9223372036854775807 kB\n";
  FeedParser(input);
  EXPECT_EQ(FindAmount(input.substr(1), "Pss:"), Bytes{1} << 50);
}

}  // namespace
}  // namespace rankrun
