#include "supervisor/logs/line_framer.h"

#include <algorithm>
#include <utility>

namespace rankrun {

namespace {

constexpr std::string_view kCursorUp = "\x1b[A";
constexpr std::string_view kEraseRow = "\x1b[K";

}  // namespace

LineFramer::Framed LineFramer::Add(std::string_view bytes) {
  const size_t complete = bytes.rfind('\n') + 1;
  if (complete == 0) {
    held_ += bytes;
    return held_.size() > kLongestHeld ? Flush() : Framed();
  }
  const std::string lines = std::exchange(held_, bytes.substr(complete));
  return lines.empty() ? Frame(bytes.substr(0, complete))
                       : Frame(lines + std::string(bytes.substr(0, complete)));
}

LineFramer::Framed LineFramer::Flush() { return Frame(std::exchange(held_, {})); }

// A progress bar wipes itself with spaces and goes up a row. Neither should leave a prefix behind.
void LineFramer::TakeCursorMoves(std::string_view& bytes, std::string& text) {
  const std::string_view rest = bytes.substr(std::min(bytes.find_first_not_of(' '), bytes.size()));
  const bool wipes =
      rest.starts_with(kCursorUp) || (rest.starts_with('\r') && !rest.starts_with("\r\n"));
  if (line_is_open_ && wipes && rest.size() < bytes.size()) {
    text += kEraseRow;
    bytes = rest;
  }
  for (; bytes.starts_with(kCursorUp); bytes.remove_prefix(kCursorUp.size())) {
    text += kCursorUp;
    line_is_open_ = true;
  }
}

LineFramer::Framed LineFramer::Frame(std::string_view bytes) {
  Framed framed{.continues_line = line_is_open_};
  framed.text.reserve(2 * bytes.size());
  const bool has_returns = bytes.find('\r') != std::string_view::npos;
  while (!bytes.empty()) {
    if (is_for_terminal_ && needs_prefix_) TakeCursorMoves(bytes, framed.text);
    if (bytes.empty()) break;
    const size_t end = has_returns ? bytes.find_first_of("\r\n") : bytes.find('\n');
    const std::string_view piece = bytes.substr(0, end == std::string_view::npos ? end : end + 1);
    // Nothing is drawn between a \r and the \r or \n after it, so that needs no prefix.
    const bool only_moves_cursor =
        (piece == "\r" && !bytes.starts_with("\r\n")) || (line_is_open_ && end == 0);
    if (needs_prefix_ && !only_moves_cursor) {
      // Another writer may have moved the bars, so this row may have a longer one.
      if (is_for_terminal_ && line_is_open_) framed.text += kEraseRow;
      framed.text += prefix_;
    }
    framed.text += piece;
    needs_prefix_ = end != std::string_view::npos;
    line_is_open_ = !piece.ends_with('\n');
    bytes.remove_prefix(piece.size());
  }
  return framed;
}

}  // namespace rankrun
