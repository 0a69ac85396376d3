#include "launcher/options/command_line.h"

#include <gmock/gmock.h>

#include "base/macros.h"
#include "base/text.h"
#include "launcher/options/values.h"
#include "tests/support/property.h"

namespace rankrun {
namespace {

using testing::ElementsAre;
using WordList = std::vector<std::string>;

TEST(CommandLine, EveryOptionParsesInEachSpelling) {
  for (const Option& option : AllOptions()) {
    for (const std::string& spelling : option.Spellings()) {
      const auto line = ParseCommandLine({option.Has(Option::kExecOnly) ? "exec" : "launch",
                                          spelling + (option.is_switch() ? "" : "=v"), "s"});
      ASSERT_TRUE(line) << spelling;
      EXPECT_EQ(line->flags.at(0).option, &option);
    }
  }
}

TEST(CommandLine, ASubcommandCountsOnlyAsTheFirstWord) {
  EXPECT_EQ(ParseCommandLine({"exec", "--", "a"})->mode, Mode::kExec);
  EXPECT_THAT(ParseCommandLine({"-m", "exec", "a"})->command, ElementsAre("exec", "a"));
  EXPECT_THAT(ParseCommandLine({"exec", "git", "--", "a"})->command, ElementsAre("git", "--", "a"));
}

TEST(CommandLine, NothingAfterTheScriptIsParsed) {
  ExpectProperty(300, [] {
    const auto word =
        rc::gen::oneOf(rc::gen::element<std::string>("--", "-h", "--nnodes", "--n", ""),
                       rc::gen::arbitrary<std::string>());
    WordList command = *rc::gen::container<WordList>(word);
    command.insert(command.begin(), {"train.py", "--first"});
    WordList arguments = {"--nproc", "2"};
    arguments.insert(arguments.end(), command.begin(), command.end());
    const Result<CommandLine> line = ParseCommandLine(arguments);
    RC_ASSERT(line->command == command);
    RC_ASSERT(line->flags.size() == 1U);
  });
}

TEST(CommandLine, EveryErrorIsOneLine) {
  ExpectProperty(500, [] {
    const std::string dashes(Pick(1, 3), '-');
    const auto line = ParseCommandLine({dashes + *rc::gen::arbitrary<std::string>()});
    if (!line) RC_ASSERT(!Contains(line.error().message, "\n"));
  });
}

TEST(Values, Endpoints) {
  EXPECT_EQ(ParseEndpoint("[::1]:29400")->host, "::1");
  EXPECT_EQ(ParseEndpoint("[::1]:29400")->port, 29400);
  EXPECT_EQ(ParseEndpoint("fe80::1")->port, std::nullopt);
  EXPECT_EQ(ParseEndpoint(" node-7.lab ")->host, "node-7.lab");
  for (const char* text : {":29400", "node:", "node:70000", "a b:1", "http://x:1"}) {
    EXPECT_FALSE(ParseEndpoint(text)) << text;
  }
}

TEST(Values, Lists) {
  EXPECT_THAT(ParseSubstrings("a,,b,c"), ElementsAre("a,b", "c"));
  EXPECT_THAT(*ParseIntegerSet("7, 2-3", 1, 255), ElementsAre(2, 3, 7));
  EXPECT_EQ(*ParseInteger("010", 0, 99), 10);
  const auto streams = *ParseStreamChoice("0:1,10:2");
  EXPECT_TRUE(streams[0].out && !streams[0].err && streams[10].err && !streams[1].out);
}

TEST(Macros, OnlyKnownNamesAreReplaced) {
  EXPECT_EQ(ExpandMacros("${local_rank} $local_rank/$local_ranks ${other} $$ $$${local_rank} $",
                         {{"local_rank", "3"}}),
            "3 3/$local_ranks ${other} $$ $${local_rank} $");
  EXPECT_EQ(ExpandMacros("$${local_rank}", {{"local_rank", "3"}}), "${local_rank}");
}

}  // namespace
}  // namespace rankrun
