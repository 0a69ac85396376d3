#include <gmock/gmock.h>

#include "base/json.h"
#include "base/text.h"
#include "base/units.h"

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

TEST(Text, UsersTextStaysText) {
  const std::string controls = "\xc2\x9b \xe2\x80\xae\xe2\x80\xac \xc2\xa9 \xe2\x82\xac";
  EXPECT_EQ(Printable(controls), "\\u009b \\u202e\\u202c \xc2\xa9 \xe2\x82\xac");
  EXPECT_EQ(Json(controls).Compact(), '"' + Printable(controls) + '"');
  EXPECT_EQ(Json::Parse(Json(controls).Compact())->text(), controls);
  EXPECT_EQ(Printable("a\x1b[2J\nb\xff"), "a\\x1b[2J\\nb\xef\xbf\xbd");
  EXPECT_EQ(ShellQuoted("it's $HOME"), "'it'\\''s $HOME'");
  EXPECT_EQ(ShellQuoted(""), "''");
  EXPECT_EQ(ToValidUtf8("\xc3\xa9\xed\xa0\x80").substr(0, 5), "\xc3\xa9\xef\xbf\xbd");
}

TEST(Json, WritesValidDocumentsFromAnyBytes) {
  const Json json = Json::Object{{"a\"", std::string("\n\xff\0", 3)}, {"n", Json::Array{1, 0.5}}};
  const Json again = *Json::Parse(json.Pretty());
  EXPECT_EQ(again["a\""].text(), std::string("\n\xef\xbf\xbd\0", 5));
  EXPECT_EQ(again["n"].Compact(), "[1,0.5]");
  EXPECT_TRUE(again["n"]["missing"].is_null());
  EXPECT_FALSE(Json::Parse(std::string(100000, '[')));
}

}  // namespace
}  // namespace rankrun
