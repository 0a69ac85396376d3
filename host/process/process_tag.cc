#include "host/process/process_tag.h"

#include <sys/resource.h>

#include "base/random.h"
#include "in_rank/journal/leave_running.h"

namespace rankrun {
namespace {

// Outermost runs take values from [2^61, 2^62) and nested ones from [2^60, 2^61).
constexpr uint64_t kOuterFloor = uint64_t{1} << 61;
constexpr uint64_t kNestedFloor = uint64_t{1} << 60;

// Odd ones are for what is left running.
uint64_t EvenNumberFrom(uint64_t floor) {
  return floor + 2 + (RandomNumber() % (floor - 2) & ~uint64_t{1});
}

// gVisor lets nobody set RLIMIT_LOCKS. RLIMIT_RSS is as unenforced, but second choice, since Slurm
// passes it on to other jobs.
auto TagResource() {
  static const auto kResource = [] {
    rlimit limit{};
    return getrlimit(RLIMIT_LOCKS, &limit) == 0 && setrlimit(RLIMIT_LOCKS, &limit) == 0
               ? RLIMIT_LOCKS
               : RLIMIT_RSS;
  }();
  return kResource;
}

}  // namespace

std::optional<ProcessTag> NewProcessTag() {
  rlimit limit{};
  if (getrlimit(TagResource(), &limit) != 0 || limit.rlim_max < kOuterFloor) return std::nullopt;
  if (limit.rlim_max < 2 * kOuterFloor) {
    return ProcessTag{EvenNumberFrom(kNestedFloor), limit.rlim_max};
  }
  const uint64_t value = EvenNumberFrom(kOuterFloor);
  return ProcessTag{value, value};
}

void ApplyProcessTag(pid_t pid, ProcessTag tag) {
  const rlimit limit{tag.value, tag.ceiling};
  prlimit(pid, TagResource(), &limit, nullptr);
}

void BorrowProcessTag(ProcessTag tag) {
  rlimit limit{};
  getrlimit(TagResource(), &limit);
  ApplyProcessTag(0, {tag.value, limit.rlim_max});
}

void MarkAsLeftRunning(pid_t pid, uint64_t tag_value) {
  rlimit limit{};
  if (!HasProcessTag(pid, tag_value) || prlimit(pid, TagResource(), nullptr, &limit) != 0) return;
  for (rlim_t* tag : {&limit.rlim_cur, &limit.rlim_max}) {
    if (IsLeftRunningMark(*tag - 1)) --*tag;
  }
  prlimit(pid, TagResource(), &limit, nullptr);
}

void ClearProcessTag(pid_t child) {
  rlimit own{};
  if (getrlimit(TagResource(), &own) == 0) prlimit(child, TagResource(), &own, nullptr);
}

bool HasProcessTag(pid_t pid, uint64_t tag_value) {
  // A damaged record must not match "unlimited" or a limit that a site has set.
  if (tag_value < kNestedFloor || tag_value >= 2 * kOuterFloor) return false;
  rlimit limit{};
  return prlimit(pid, TagResource(), nullptr, &limit) == 0 &&
         (limit.rlim_cur == tag_value || limit.rlim_max == tag_value);
}

std::vector<Process> TaggedProcesses(uint64_t tag_value) {
  std::vector<Process> tagged;
  if (tag_value == 0) return tagged;
  for (const pid_t pid : AllPids()) {
    if (!HasProcessTag(pid, tag_value)) continue;
    // Asked again, so that the start time is surely that of the process with the tag.
    std::optional<Process> process = ReadProcess(pid);
    if (process && !process->dead() && HasProcessTag(pid, tag_value))
      tagged.push_back(std::move(*process));
  }
  return tagged;
}

}  // namespace rankrun
