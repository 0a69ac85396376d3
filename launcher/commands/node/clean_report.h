#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "supervisor/cleanup/strays.h"

namespace rankrun {

// What `rankrun clean` found and did.
struct CleanResult {
  bool dry_run = false;
  std::vector<FoundRun> runs;
  std::vector<StrayProcess> stray_processes;
  std::vector<StrayObject> stray_objects;
  bool strays_removed = false;
  Cleanup stray_cleanup;
};

std::string DescribeFindings(const CleanResult& result);
std::string DescribeStrayOutcome(const CleanResult& result);
Json ToJson(const CleanResult& result);

}  // namespace rankrun
