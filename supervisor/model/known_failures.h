#pragma once

// The failures that are known by their messages, and the driver's Xids.

#include <span>
#include <string_view>
#include <vector>

namespace rankrun {

// Where the fault lies. If a message fits several, its row has the likeliest, and names the rest.
enum class FailureClass { kUnknown, kCode, kData, kResources, kNode, kNetwork, kVictim };

struct KnownFailure {
  enum class Role {
    kError,
    // It leaves the process without a usable GPU, so any later error only follows from it.
    kGpuFault,
    kTimeout  // of a collective
  };

  std::string_view name;
  FailureClass of;
  // One line of the error must have one of these. " ... " stands for any text, and ^ for its start.
  std::vector<std::string_view> phrases;
  // Both are empty if the error speaks for itself.
  std::string_view why;
  std::string_view remedy;
  std::string_view what;  // for the headline, in place of the exit status
  Role role = Role::kError;
  std::string_view within;  // what the traceback must have too
};

// The first row that fits counts, so they go from the most particular to the most general.
std::span<const KnownFailure> KnownFailures();
// Null for a name that has no row.
const KnownFailure* KnownFailureNamed(std::string_view name);

struct KnownXid {
  std::vector<int> numbers;
  FailureClass of;
  std::string_view meaning;
};

std::span<const KnownXid> KnownXids();
const KnownXid& KnownXidNumbered(int number);

}  // namespace rankrun
