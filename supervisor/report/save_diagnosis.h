#pragma once

// The words for saves under --checkpoint-dir, and for recycling.

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "supervisor/policy/plan.h"

namespace rankrun {

struct SaveNews {
  std::string folder;
  Saves saves;                  // of the whole job
  std::optional<Duration> age;  // of the last whole one
  bool was_torn_read = false;   // by this attempt

  std::string PathOf(const std::string& name) const;
};

// The `saved`, `torn` and `unsure` lines.
std::vector<Detail> Describe(const SaveNews& news);
// For a rank that reaches its limit in `time_left`. `next_in` is when a save is expected.
Detail DescribeWaitForSave(const std::string& folder, std::optional<Duration> next_in,
                           std::optional<Duration> time_left);
// `news` is from the start of the attempt.
std::string DescribeNotFurther(const SaveNews& news, Resumption resumption, bool recycles);
Cause DescribeOverwrite(const SaveNews& news, const std::string& path);
std::string DescribeUnwatchedSaves(const std::string& why);
// `header` is that job's first event.
std::string DescribeOtherJob(const std::string& folder, const Json& header);
std::string DescribeNoHandler(int signal);

}  // namespace rankrun
