#include "base/json.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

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
