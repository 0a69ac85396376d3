#include "host/process_tag.h"

#include <sys/resource.h>

#include "base/random.h"

namespace rankrun {
namespace {

// Outermost runs take values from [2^61, 2^62) and nested ones from [2^60, 2^61).
constexpr uint64_t kOuterFloor = uint64_t{1} << 61;
constexpr uint64_t kNestedFloor = uint64_t{1} << 60;

}  // namespace

std::optional<ProcessTag> NewProcessTag() {
  rlimit limit{};
  if (getrlimit(RLIMIT_LOCKS, &limit) != 0 || limit.rlim_max < kOuterFloor) return std::nullopt;
  if (limit.rlim_max < 2 * kOuterFloor) {
    return ProcessTag{kNestedFloor + RandomNumber() % kNestedFloor, limit.rlim_max};
  }
  const uint64_t value = kOuterFloor + RandomNumber() % kOuterFloor;
  return ProcessTag{value, value};
}

void ApplyProcessTag(pid_t pid, ProcessTag tag) {
  const rlimit limit{tag.value, tag.ceiling};
  prlimit(pid, RLIMIT_LOCKS, &limit, nullptr);
}

void BorrowProcessTag(ProcessTag tag) {
  rlimit limit{};
  getrlimit(RLIMIT_LOCKS, &limit);
  ApplyProcessTag(0, {tag.value, limit.rlim_max});
}

void ClearProcessTag(pid_t child) {
  rlimit own{};
  if (getrlimit(RLIMIT_LOCKS, &own) == 0) prlimit(child, RLIMIT_LOCKS, &own, nullptr);
}

bool HasProcessTag(pid_t pid, uint64_t tag_value) {
  // A damaged record must not match "unlimited" or a limit that a site has set.
  if (tag_value < kNestedFloor || tag_value >= 2 * kOuterFloor) return false;
  rlimit limit{};
  return prlimit(pid, RLIMIT_LOCKS, nullptr, &limit) == 0 &&
         (limit.rlim_cur == tag_value || limit.rlim_max == tag_value);
}

}  // namespace rankrun
