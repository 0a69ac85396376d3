#pragma once

// Which code is the user's. It is C, so that the agent and the launcher agree.

#include <stddef.h>
#include <string.h>

// An installed package's file as a path from that package on, such as "torch/nn/init.py". It is ""
// for Python's own files and generated code, and NULL for the user's.
static inline const char* PathInLibrary(const char* file) {
  const char* path = NULL;
  for (const char* at = strchr(file, '/'); at != NULL; at = strchr(at + 1, '/')) {
    if (strncmp(at, "/site-packages/", 15) == 0 || strncmp(at, "/dist-packages/", 15) == 0)
      path = at + 15;
  }
  if (path != NULL) return path;
  if (file[0] == '<')
    return strcmp(file, "<string>") == 0 || strcmp(file, "<stdin>") == 0 ? NULL : "";
  return strstr(file, "/lib/python3.") != NULL || strstr(file, "/lib64/python3.") != NULL ? ""
                                                                                          : NULL;
}
