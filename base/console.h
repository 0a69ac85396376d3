#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/units.h"

namespace rankrun {

enum class Stream { kStdout, kStderr };
inline constexpr std::array kStreams = {Stream::kStdout, Stream::kStderr};

// A value for each of the two streams.
template <typename T>
struct PerStream {
  T& operator[](Stream stream) { return stream == Stream::kStdout ? out : err; }
  const T& operator[](Stream stream) const { return stream == Stream::kStdout ? out : err; }
  T out{};
  T err{};
};

struct TerminalSize {
  int columns = 0;
  int rows = 0;
};

// Nothing unless that stream is a terminal that knows its size.
std::optional<TerminalSize> MeasureTerminal(Stream stream);

// Prints one of rankrun's messages directly, for when there is no job to keep supervising.
void PrintMessageNow(std::string_view message);

// The launcher's stdout and stderr, written by threads of their own so that a reader that stops
// reading stops nothing else. Memory is bounded: see Show. Safe to use from any thread.
class Console {
 public:
  // How long a reader may take nothing before it counts as stuck.
  static constexpr Duration kPatience = 10s;

  Console();
  ~Console();

  // One of rankrun's own messages, on stderr. Never waits.
  void PrintMessage(std::string_view message);

  // Ranks' output from `source`, which tells writers apart. If `text` continues a line that
  // another writer has since broken into, the line starts again with `prefix`.
  // Waits for a slow reader; drops the text while the reader is stuck or gone.
  void Show(Stream stream, const void* source, std::string_view prefix, std::string_view text,
            bool continues_line);

  // From now on a reader is given only `grace` more, however well it reads.
  void Hurry(Duration grace);
  // Whether nothing is left to wait for: all is written, or cannot be.
  bool Drained();
  // Bytes that were dropped because a reader was stuck, or are still waiting for it.
  Bytes undelivered();

 private:
  class Outlet;
  PerStream<std::shared_ptr<Outlet>> outlets_;
};

}  // namespace rankrun
