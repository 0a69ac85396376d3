#pragma once

#include <string>
#include <vector>

#include "host/environment.h"

namespace rankrun {

// A run inside another tells the outer one where its folder is and what it keeps, by files in the
// outer one's folder.
class Nesting {
 public:
  // Does nothing outside another run.
  Nesting(const Environment& environment, const std::string& own_folder,
          const std::vector<std::string>& keep_patterns);
  // Once this run has cleaned up after itself.
  void Leave() const;

  const std::vector<std::string>& outer_keep_patterns() const { return outer_keep_patterns_; }

 private:
  std::string link_;
  std::vector<std::string> outer_keep_patterns_;
};

struct NestedRuns {
  std::vector<std::string> folders;  // of those that have not left
  std::vector<std::string> keep_patterns;
};
NestedRuns ReadNestedRuns(const std::string& run_folder);

}  // namespace rankrun
