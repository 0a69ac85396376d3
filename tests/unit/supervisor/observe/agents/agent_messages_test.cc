#include "supervisor/observe/agents/agent_messages.h"

#include <gmock/gmock.h>

#include "supervisor/observe/agents/tally_message.h"

namespace rankrun {
namespace {

AgentMessage MessageOf(const Json& facts) {
  return AgentStream().Take("\x1e" + facts.Compact() + "\n").at(0);
}

TEST(AgentStream, AMessageMayBeSplitAnywhereAndStandInTheMidstOfADump) {
  const std::string_view bytes = "Sta\x1e{\"kind\":\"loader\",\"index\":3}\nck\n";
  for (size_t at = 0; at <= bytes.size(); ++at) {
    AgentStream stream;
    std::vector<AgentMessage> messages = stream.Take(bytes.substr(0, at));
    for (AgentMessage& later : stream.Take(bytes.substr(at))) messages.push_back(std::move(later));
    ASSERT_EQ(messages.size(), 1U);
    EXPECT_EQ(messages[0].kind, "loader");
    EXPECT_EQ(messages[0].Small("index"), 3);
    EXPECT_EQ(stream.dumps(), "Stack\n");
  }
}

TEST(AgentStream, ATornOrHugeMessageCostsOnlyItself) {
  const std::string huge = "\x1e\"" + std::string(AgentStream::kLongest, 'x') + "\"\n";
  for (const std::string& bad : {std::string("\x1e{\"kind\":"), std::string("\x1e{]\n"), huge}) {
    const std::vector<AgentMessage> messages = AgentStream().Take(bad + "\x1e{\"kind\":\"bye\"}\n");
    ASSERT_EQ(messages.size(), 1U);
    EXPECT_EQ(messages[0].kind, "bye");
  }
}

TEST(AgentMessage, ANumberIsBoundedAndMayBeSpelt) {
  const std::tuple<Json, std::optional<int>, int64_t> cases[] = {
      {7, 7, 7},
      {" 7", 7, 7},
      {true, 1, 1},
      {"", std::nullopt, 0},
      {-1, std::nullopt, 0},
      {1e300, std::nullopt, 0},
      {int64_t{1} << 62, std::nullopt, int64_t{1} << 54}};
  for (const auto& [value, small, large] : cases) {
    const AgentMessage message = MessageOf(Json::Object{{"n", value}});
    EXPECT_EQ(message.Small("n"), small) << value.Compact();
    EXPECT_EQ(message.Large("n"), large) << value.Compact();
  }
}

TEST(AgentMessage, ListsAndTheirItemsAreBounded) {
  const Json item = Json::Object{{"file", "a\n" + std::string(999, 'b')},
                                 {"entered", int64_t{1} << 62},
                                 {"time", int64_t{1} << 62}};
  const Json many = Json::Array(101, item);
  const auto with = [&](const char* key) {
    return MessageOf(Json::Object{{"kind", "census"}, {key, many}});
  };
  EXPECT_EQ(StackIn(with("stack")).size(), 100U);
  EXPECT_EQ(StackIn(with("stack"))[0].file, "a " + std::string(398, 'b'));
  TallyLog log;
  Apply(MessageOf(Json::Object{{"kind", "tally"}, {"counts", many}, {"lines", many}}), {}, log);
  EXPECT_EQ(log.latest().counts.at(63).entered, int64_t{1} << 40);
  EXPECT_EQ(log.latest().lines.at(31).time, 24h * 100);
  PythonProcess process;
  Apply(with("holders"), {}, process);
  EXPECT_EQ(process.census.holders.size(), 16U);
}

}  // namespace
}  // namespace rankrun
