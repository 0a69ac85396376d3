#include "supervisor/model/traceback.h"

#include <fmt/format.h>

#include <algorithm>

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

}  // namespace rankrun
