#include "supervisor/report/stack_format.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "base/result.h"
#include "base/text.h"

namespace rankrun {

namespace {

constexpr size_t kMostGroups = 16;

}  // namespace

std::string FormatFrames(const std::vector<Frame>& frames, std::string_view indent) {
  std::string text;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    text += fmt::format("{}File \"{}\", line {}, in {}\n", indent, Printable(frame->file),
                        frame->line, Printable(frame->function));
    if (!frame->source.empty()) text += fmt::format("{}  {}\n", indent, Printable(frame->source));
  }
  return text;
}

std::string FormatStack(const RankStack& stack) {
  return stack.frames.empty() ? fmt::format("    (no stack: {})\n", Printable(stack.problem))
                              : FormatFrames(stack.frames, "    ");
}

std::string FormatStackGroups(const std::vector<RankStack>& stacks) {
  struct Group {
    std::set<int> ranks;
    const RankStack* first = nullptr;
    std::string text;
  };
  std::map<std::string, Group> by_text;
  for (const RankStack& stack : stacks) {
    const std::string text = FormatStack(stack);
    by_text.try_emplace(text, Group{{}, &stack, text}).first->second.ranks.insert(stack.rank);
  }
  std::vector<Group> groups;
  groups.reserve(by_text.size());
  for (auto& [text, group] : by_text) groups.push_back(std::move(group));
  std::ranges::sort(groups, {}, [](const Group& group) {
    return std::tuple(-std::ssize(group.ranks), !MayWaitForPeers(group.first->frames),
                      *group.ranks.begin());
  });

  std::string text;
  for (size_t at = 0; at < groups.size(); ++at) {
    const Group& group = groups[at];
    const RankStack& first = *group.first;
    text += group.ranks.size() == 1
                ? fmt::format("  rank {} ({}{})", first.rank, Printable(first.host),
                              first.pid != 0 ? fmt::format(", pid {}", first.pid) : "")
                : fmt::format("  ranks {} ({} of {})", FormatRanges(group.ranks, 16),
                              group.ranks.size(), stacks.size());
    // Of many groups, the largest and the smallest are in full, and the rest show where they are.
    const bool is_shortened = at > 0 && at + kMostGroups <= groups.size() && !first.frames.empty();
    if (is_shortened) {
      const Frame place{first.frames[0].file, first.frames[0].line, first.frames[0].function};
      text += ": " + FormatFrames({place}, "");
    } else {
      text += "\n" + group.text;
    }
  }
  return text;
}

std::string Describe(StackProblem problem) {
  using enum StackProblem;
  switch (problem) {
    case kNone:
      return "";
    case kNoHook:
      return "it runs no Python with rankrun's hook";
    case kStopped:
      return "it is stopped";
    case kInKernel:
      return "it is stuck in the kernel, as on a dead disk or driver";
    case kWaitsForSignal:
      return "it waits for a signal";
    case kClosedFile:
      return "it has closed the hook's file";
    case kExited:
      return "it has just exited";
    case kNoAnswer:
      return "it does not answer";
    case kDiskIsStuck:
      return "its files do not answer";
  }
  return {};
}

}  // namespace rankrun
