#include "supervisor/model/traceback.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "base/text.h"
#include "supervisor/model/stacks.h"

namespace rankrun {

std::string PlaceIn(std::string_view traceback) {
  std::vector<Frame> frames = ParseFrames(traceback);

  if (!traceback.starts_with(kCrashMark)) std::ranges::reverse(frames);
  return PlaceOf(frames);
}

std::string ErrorLineOf(std::string_view traceback) {
  constexpr size_t kLongest = 300;
  const std::vector<std::string_view> lines = Split(traceback, '\n');
  if (traceback.starts_with(kCrashMark)) {
    const std::string place = PlaceIn(traceback);
    return fmt::format("{}{}{}", lines[0].substr(kCrashMark.size(), kLongest),
                       place.empty() ? "" : " at ", place);
  }
  const auto last_frame = std::find_if(lines.rbegin(), lines.rend(), [](std::string_view line) {
    return line.starts_with("  File \"");
  });
  const auto error = std::find_if(last_frame.base(), lines.end(), [](std::string_view line) {
    return !line.empty() && line[0] != ' ';
  });
  const bool has_exception = last_frame != lines.rend() && error != lines.end();
  return std::string((has_exception ? *error : lines.back()).substr(0, kLongest));
}

std::string WithoutNumbers(std::string_view error) {
  std::string text;
  bool is_in_number = false;
  for (const unsigned char letter : error) {
    is_in_number = std::isdigit(letter) != 0 ||
                   (is_in_number && (std::isxdigit(letter) != 0 || letter == 'x' || letter == '.'));
    if (!is_in_number) text += static_cast<char>(letter);
  }
  return text;
}

}  // namespace rankrun
