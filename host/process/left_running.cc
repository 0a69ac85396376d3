#include "host/process/left_running.h"

#include <algorithm>

#include "host/process/process_tag.h"
#include "in_rank/journal/leave_running.h"

namespace rankrun {

bool LeftRunning::Matches(const std::string& name, const std::vector<std::string>& command) const {
  std::vector<const char*> words(command.size());
  std::ranges::transform(command, words.begin(), &std::string::c_str);
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return MatchesProcess(pattern.c_str(), name.c_str(), static_cast<int>(words.size()),
                          words.data());
  });
}

bool LeftRunning::IsMarked(pid_t pid) const { return pid != leader && HasProcessTag(pid, tag - 1); }

bool LeftRunning::operator()(const Process& process) const {
  if (IsMarked(process.id.pid)) return true;
  if (!is_on() || process.id.pid == leader) return false;
  if (!Matches(process.name, CommandLineOf(process))) return false;
  for (const Process& member : WithDescendants({process})) MarkAsLeftRunning(member.id.pid, tag);
  return true;
}

}  // namespace rankrun
