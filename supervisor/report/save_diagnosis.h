#pragma once

// The words for saves under --checkpoint-dir, and for recycling.

#include <optional>
#include <string>
#include <vector>

#include "supervisor/policy/plan.h"

namespace rankrun {

struct SaveNews {
  std::string folder;
  Saves saves;                  // of the whole job
  std::optional<Duration> age;  // of the last whole one
  bool was_torn_read = false;   // by this attempt

  std::string PathOf(const std::string& name) const;
};

// The `saved` and `torn` lines.
std::vector<Detail> Describe(const SaveNews& news);
// For a rank that reaches its limit in `time_left`. `next_in` is when a save is expected.
Detail DescribeWaitForSave(const std::string& folder, std::optional<Duration> next_in,
                           std::optional<Duration> time_left);
std::string DescribeNoResume(const std::string& folder);
std::string DescribeNoHandler(int signal);

}  // namespace rankrun
