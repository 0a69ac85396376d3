#pragma once

// What a node's ranks have printed, as the history keeps it. After a heading with the version, each
// line is "NUMBER UNIX_MILLISECONDS ATTEMPT RANK KIND TEXT". Every later release must read it.

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"
#include "base/units.h"

namespace rankrun {

inline constexpr const char* kOutputFile = "output.txt";
inline constexpr std::string_view kOutputHeading = "rankrun output 1\n";
inline constexpr size_t kLargestOutput = 4 * kMiB;

struct PrintedLine {
  enum Kind : char { kStdout = 'o', kStderr = 'e', kGap = '-' };

  int64_t number = 0;  // rising, within a launcher's file. A gap has that of its last line
  int64_t milliseconds = 0;
  int attempt = 0;
  int rank = 0;
  Kind kind = kStdout;
  std::string_view text;  // as it was written, without its line break
};

void AppendPrinted(const PrintedLine& line, std::string& records);
// Passes over what is no whole record, such as the heading. The lines point into `records`.
std::vector<PrintedLine> ParsePrinted(std::string_view records);
// Fails for the file of a later release.
Status CheckOutputVersion(std::string_view file);
// Keeps the start and the end of what each rank has printed in each attempt, in about `budget`
// bytes. One that prints much takes no room from one that prints little.
std::string TrimPrinted(std::string_view records, size_t budget);
// Without the escape sequences of colours and progress bars, and with other controls spelt out.
std::string PlainText(std::string_view text);

}  // namespace rankrun
