#include "base/units.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

using testing::HasSubstr;

TEST(Units, SizesAreBinaryInEverySpelling) {
  for (const char* text : {"40G", "40g", "40GiB", "40 GB", "40Gi", " 40960m "}) {
    EXPECT_EQ(ParseSize(text).value_or(0), 40 * kGiB) << text;
  }
  EXPECT_EQ(*ParseSize("1.5g"), 1536 * kMiB);
  EXPECT_EQ(*ParseSize("0"), 0);
  EXPECT_THAT(ParseSize("512").error().message, HasSubstr("512M"));
  for (const char* text : {"", "G", "-1G", "1,5G", "4X", "nanG", "1e30G", "4 G B"}) {
    EXPECT_FALSE(ParseSize(text)) << text;
  }
}

TEST(Units, Durations) {
  EXPECT_EQ(*ParseDuration("30"), 30s);
  EXPECT_EQ(*ParseDuration("0.25"), 250ms);
  EXPECT_EQ(*ParseDuration("10 MIN"), 10min);
  for (const char* text : {"", "-1", "soon", "inf", "1e99", "5 parsecs"}) {
    EXPECT_FALSE(ParseDuration(text)) << text;
  }
  EXPECT_EQ(FormatDuration(3h + 12min + 5s), "3 h 12 min");
  EXPECT_EQ(FormatDuration(59970ms), "1 min");
  EXPECT_EQ(FormatDuration(4200ms), "4.2 s");
  EXPECT_EQ(FormatSize(40 * kGiB + 100 * kMiB), "40.1 GiB");
  EXPECT_EQ(FormatSize(512 * kMiB), "512 MiB");
}

}  // namespace
}  // namespace rankrun
