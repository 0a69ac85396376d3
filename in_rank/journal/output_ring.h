#pragma once

// How a rank's processes keep a copy of what they print. It is C, so that the preloaded library and
// the launcher can both include it.
//
// The launcher has a memory file with two rings for each keeper. Writers take cells by adding to a
// ring's count, so they need no lock, and one that is killed leaves at most a gap.

#include <stdint.h>

enum { kErrorCells = 16383, kPrintedCells = 65536, kCellText = 50 };

struct OutputCell {
  uint32_t number;  // the count just after it was taken. It is written last
  int32_t pid;
  uint32_t milliseconds;  // of the monotonic clock, which wrap around
  uint8_t fd;
  uint8_t length;
  char text[kCellText];
};

// The stdout and stderr that a rank was started with.
struct GivenStreams {
  uint64_t files[2][2];  // their devices and inodes
  // Of the launcher's terminal, less the prefix, if they are pipes that lead there.
  uint16_t columns;
  uint16_t rows;
  uint32_t are_kept;
};

// 5 MiB, which take memory only as they are written.
struct KeeperRings {
  uint64_t error_count;
  uint64_t printed_count;
  int64_t steps;  // the most backward passes that one of its processes has made in this attempt
  struct GivenStreams given;
  // All that goes to a descriptor 2, wherever that leads. No flood of stdout displaces last words.
  struct OutputCell errors[kErrorCells];
  // All that goes to those two streams, for the history. What a pipe or `> file` takes is not
  // there.
  struct OutputCell printed[kPrintedCells];
};
