#include "supervisor/agents/agent_messages.h"

#include <gmock/gmock.h>

namespace rankrun {
namespace {

TEST(AgentStream, AMessageMayBeSplitAnywhereAndStandInTheMidstOfADump) {
  const std::string_view bytes = "Sta\1loader\3index=3\2ck\n";
  for (size_t at = 0; at <= bytes.size(); ++at) {
    AgentStream stream;
    std::vector<AgentMessage> messages = stream.Take(bytes.substr(0, at));
    for (AgentMessage& later : stream.Take(bytes.substr(at))) messages.push_back(std::move(later));
    ASSERT_EQ(messages.size(), 1U);
    EXPECT_EQ(messages[0].Small("index"), 3);
    EXPECT_EQ(stream.dumps(), "Stack\n");
  }
}

}  // namespace
}  // namespace rankrun
