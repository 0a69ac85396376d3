#pragma once

// How a rank's processes keep a copy of what they write to stderr. It is C, so that the preloaded
// library and the launcher can both include it.
//
// The launcher has a memory file with a ring for each keeper. Writers take cells by adding to the
// ring's count, so they need no lock, and one that is killed leaves at most a gap.

#include <stdint.h>

enum { kStderrCells = 16383, kStderrCellText = 51 };

struct StderrCell {
  uint32_t number;  // the count just after it was taken. It is written last
  int32_t pid;
  uint32_t milliseconds;  // of the monotonic clock, which wrap around
  uint8_t length;
  char text[kStderrCellText];
};

// 1 MiB, which takes memory only as it is written.
struct StderrRing {
  uint64_t count;
  int64_t steps;  // the most backward passes that one of its processes has made in this attempt
  char unused[48];
  struct StderrCell cells[kStderrCells];
};
