#include "supervisor/logs/line_framer.h"

#include "tests/support/property.h"

namespace rankrun {
namespace {

TEST(LineFramer, WholeLinesComeOutHoweverTheyGoIn) {
  ExpectProperty(500, [] {
    const auto text =
        *rc::gen::container<std::string>(rc::gen::element('a', 'b', '\n', '\r')) + "\n";
    LineFramer framer("[0]:");
    std::string pieced;
    for (size_t at = 0; at < text.size();) {
      const size_t length = Pick(1, 9);
      const LineFramer::Framed framed = framer.Add(text.substr(at, length));
      RC_ASSERT(framed.text.empty() || framed.text.ends_with('\n'));
      pieced += framed.text;
      at += length;
    }
    RC_ASSERT(pieced == LineFramer("[0]:").Add(text).text);
  });
}

TEST(LineFramer, ProgressBarsAreRedrawnWithTheirPrefix) {
  LineFramer framer("[0]:");
  EXPECT_EQ(framer.Add("a\r\n\n\r1%").text, "[0]:a\r\n[0]:\n");
  EXPECT_TRUE(framer.holds_progress_bar());
  EXPECT_EQ(framer.Flush().text, "\r[0]:1%");
  const LineFramer::Framed rest = framer.Add("\r2%\n");
  EXPECT_EQ(rest.text, "\r[0]:2%\n");
  EXPECT_TRUE(rest.continues_line);
}

TEST(LineFramer, OnATerminalAWipedBarLeavesNoPrefix) {
  LineFramer framer("[0]:", true);
  EXPECT_EQ(framer.Add("\r   \r\x1b[Aloss\n").text, "\r\x1b[K\r\x1b[A\x1b[K[0]:loss\n");
  EXPECT_EQ(framer.Add("\r  indented\r\n").text, "\r\x1b[K[0]:  indented\r\n");
}

TEST(LineFramer, AnEndlessLineIsNotHeldForEver) {
  LineFramer framer("[0]:");
  EXPECT_EQ(framer.Add(std::string(LineFramer::kLongestHeld + 1, 'x')).text.size(),
            LineFramer::kLongestHeld + 5);
  EXPECT_EQ(framer.Add("y\n").text, "y\n");
}

}  // namespace
}  // namespace rankrun
