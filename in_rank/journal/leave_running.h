#pragma once

// What --leave-running matches. It is C, so that the preloaded library and the launcher agree.

#include <fnmatch.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// The patterns, one to a line.
#define LEAVE_RUNNING_VARIABLE "RANKRUN_LEFT_RUNNING"

enum { kLongestMatchedCommand = 4096 };

// A run's tag is even. One less marks what that run leaves running, and is inherited like the tag.
static inline bool IsLeftRunningMark(uint64_t limit) {
  return limit >= (uint64_t)1 << 60 && limit < (uint64_t)1 << 62 && limit % 2 == 1;
}

// By the process's name, its program's, or its command line with or without the program's folder.
static inline bool MatchesProcess(const char* pattern, const char* name, int count,
                                  const char* const* words) {
  if (fnmatch(pattern, name, 0) == 0) return true;
  if (count == 0) return false;
  const char* slash = strrchr(words[0], '/');
  const char* program = slash ? slash + 1 : words[0];
  if (fnmatch(pattern, program, 0) == 0) return true;
  // The line of `sh -c` only mentions programs.
  const size_t length = strlen(program);
  if (count > 1 && length >= 2 && strcmp(program + length - 2, "sh") == 0 && words[1][0] == '-' &&
      strchr(words[1], 'c'))
    return false;
  char line[kLongestMatchedCommand] = "";
  for (int at = 0; at < count; ++at) {
    if (at > 0) strncat(line, " ", sizeof line - 1 - strlen(line));
    strncat(line, words[at], sizeof line - 1 - strlen(line));
  }
  const size_t folder = (size_t)(program - words[0]);
  return fnmatch(pattern, line, 0) == 0 ||
         (folder < sizeof line && fnmatch(pattern, line + folder, 0) == 0);
}
