#include "base/files.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "tests/support/scratch.h"

namespace rankrun {
namespace {

using testing::ElementsAre;

TEST(Files, RemovingATreeFollowsNoLink) {
  const Scratch scratch;
  scratch.Write("precious/file", "x");
  scratch.Write("doomed/inner/file", "x");
  ASSERT_EQ(symlink("../precious", (scratch.path() + "/doomed/link").c_str()), 0);
  EXPECT_TRUE(RemoveTree(scratch.path() + "/doomed"));
  EXPECT_THAT(ListFolder(scratch.path()), ElementsAre("precious"));
  EXPECT_TRUE(Exists(scratch.path() + "/precious/file"));
}

}  // namespace
}  // namespace rankrun
