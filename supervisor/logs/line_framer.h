#pragma once

#include <string>
#include <string_view>

#include "base/units.h"

namespace rankrun {

// Cuts one stream into whole lines and puts a prefix on each. Pure.
class LineFramer {
 public:
  // An unfinished line is held back until it is this long.
  static constexpr size_t kLongestHeld = 1 * kMiB;

  struct Framed {
    std::string text;
    bool continues_line = false;  // its start finishes a part that was given out earlier
  };

  explicit LineFramer(std::string prefix, bool is_for_terminal = false)
      : prefix_(std::move(prefix)), is_for_terminal_(is_for_terminal) {}

  // The lines that `bytes` completes. A \r starts a line anew, so the prefix follows it too.
  Framed Add(std::string_view bytes);
  // The unfinished line, such as a prompt or a progress bar.
  Framed Flush();

  const std::string& prefix() const { return prefix_; }
  bool holds_text() const { return !held_.empty(); }
  bool holds_progress_bar() const { return held_.find('\r') != std::string::npos; }

 private:
  Framed Frame(std::string_view bytes);
  void TakeCursorMoves(std::string_view& bytes, std::string& text);

  std::string prefix_;
  bool is_for_terminal_;
  std::string held_;
  bool line_is_open_ = false;
  bool needs_prefix_ = true;
};

}  // namespace rankrun
