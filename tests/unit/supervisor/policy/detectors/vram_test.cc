#include "supervisor/policy/detectors/vram.h"

#include <gmock/gmock.h>

#include "tests/support/samples.h"

namespace rankrun {
namespace {

using testing::IsEmpty;

std::vector<VramDetector::Finding> Play(const std::vector<GpuUser>& in_turn,
                                        std::optional<bool> has_open = true) {
  VramDetector detector({{1 * kGiB}}, 0, true, kStart);
  std::vector<VramDetector::Finding> all;
  Instant now = kStart;
  for (const GpuUser& user : in_turn) {
    const DriverSample sample{now += 500ms,
                              {{.total = 8 * kGiB, .used = user.used, .users = {user}}}};
    for (auto& found : detector.Observe(sample, {}, [&](int) { return has_open; }))
      all.push_back(std::move(found));
  }
  return all;
}

TEST(VramDetector, ItTakesTwoSamplesInARowToBeOverTheBudget) {
  const GpuUser under{7, 100 * kMiB, 0};
  const GpuUser over{7, 2 * kGiB, 0};
  EXPECT_THAT(Play({under, over, under, over}), IsEmpty());
  const auto found = Play({under, over, over, over});
  ASSERT_EQ(found.size(), 1U);
  EXPECT_EQ(std::get<BudgetCrossed>(found[0]).crossing, Crossing::kOver);
}

TEST(VramDetector, SaysOnceWhyABudgetCannotBeHeld) {
  using enum VramUnenforced::Reason;
  const GpuUser of_host{.used = kGiB, .is_alive = false};
  const struct {
    GpuUser user;
    std::optional<bool> has_open;
    std::vector<VramUnenforced::Reason> wanted;
  } kCases[] = {{{.rank = 0}, true, {kNoFigures}},
                {of_host, true, {kOtherPids}},
                {of_host, std::nullopt, {kOtherPids}},
                {of_host, false, {}},
                {{.used = kGiB, .is_mps_server = true}, true, {kOtherPids}},
                {{.used = kGiB}, true, {}}};
  for (const auto& [user, has_open, wanted] : kCases) {
    std::vector<VramUnenforced::Reason> reasons;
    for (const auto& found : Play({user, user, user}, has_open))
      reasons.push_back(std::get<VramUnenforced>(found).reason);
    EXPECT_EQ(reasons, wanted);
  }
}

}  // namespace
}  // namespace rankrun
