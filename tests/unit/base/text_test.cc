#include "base/text.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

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

}  // namespace
}  // namespace rankrun
