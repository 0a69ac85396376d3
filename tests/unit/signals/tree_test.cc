#include "signals/tree.h"

#include <gmock/gmock.h>

#include <csignal>

namespace rankrun {
namespace {

using testing::ElementsAre;

TEST(Tree, ANoticeGoesToTheTopmostHandlers) {
  const auto process = [](pid_t pid, pid_t parent, bool handles) {
    return Process{
        .id = {pid}, .parent = parent, .caught_signals = handles ? 1ULL << (SIGUSR1 - 1) : 0};
  };
  const auto chosen = [](const std::vector<Process>& tree) {
    std::vector<pid_t> pids;
    for (const Process& handler : TopmostHandlers(tree, 10, SIGUSR1))
      pids.push_back(handler.id.pid);
    return pids;
  };
  EXPECT_THAT(chosen({process(9, 1, true), process(10, 1, false), process(11, 10, true),
                      process(12, 10, true), process(13, 11, true)}),
              ElementsAre(11, 12));
  EXPECT_THAT(chosen({process(9, 1, true), process(10, 1, false)}), ElementsAre(9));
}

}  // namespace
}  // namespace rankrun
