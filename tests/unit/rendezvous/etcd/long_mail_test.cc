#include "rendezvous/etcd/long_mail.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

TEST(LongMail, PartsOfAnyOrderMakeTheLetterAndALaterOneReplacesIt) {
  std::string text;
  for (int count = 0; count < 200000; ++count) text += "\"\xe2\x82\xac";
  const std::vector<Json> parts = SplitMail(2, Json(text).Compact());
  ASSERT_EQ(parts.size(), 4);
  MailParts inbox;
  EXPECT_FALSE(inbox.Add(SplitMail(1, Json(text + text).Compact())[5]));
  for (const int number : {1, 2, 3}) {
    EXPECT_LT(parts[number].Compact().size(), kLongestWholeMail + 100);
    EXPECT_FALSE(inbox.Add(parts[number]));
  }
  EXPECT_TRUE(inbox.Add(parts[0]) == Json(text));
}

}  // namespace
}  // namespace rankrun
