// What scripts/sanitize fuzz has found.

#include <gtest/gtest.h>

#include "host/process_memory.h"

namespace rankrun {
namespace {

TEST(FuzzFindings, AHugeAmountInProcDoesNotOverflow) {
  EXPECT_EQ(FindAmount("Pss: 9223372036854775807 kB\n", "Pss:"), Bytes{1} << 50);
}

}  // namespace
}  // namespace rankrun
