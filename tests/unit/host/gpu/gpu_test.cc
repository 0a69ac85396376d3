#include "host/gpu/gpu.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

TEST(Gpus, VisibleDevicesFollowCudasRules) {
  const std::vector<Gpu> all = {{.index = 0, .uuid = "GPU-aa"},
                                {.index = 1, .uuid = "GPU-ab"},
                                {.index = 2, .uuid = "GPU-c", .mig_uuids = {"MIG-x"}}};
  const auto visible = [&](const std::optional<std::string>& chosen) {
    std::string indices;
    for (const Gpu& gpu : VisibleGpus({all}, chosen)) indices += std::to_string(gpu.index);
    return indices;
  };
  EXPECT_EQ(visible(std::nullopt), "012");
  EXPECT_EQ(visible(""), "");
  EXPECT_EQ(visible("2, 0"), "20");
  EXPECT_EQ(visible("1,7,0"), "1");
  EXPECT_EQ(visible("GPU-ab,MIG-x"), "12");
  EXPECT_EQ(visible("GPU-a"), "");
}

}  // namespace
}  // namespace rankrun
