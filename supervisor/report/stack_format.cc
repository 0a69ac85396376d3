#include "supervisor/report/stack_format.h"

#include <algorithm>
#include <climits>
#include <map>
#include <set>

#include "base/result.h"
#include "base/text.h"

namespace rankrun {

namespace {

constexpr size_t kMostGroups = 16;

// Of a stack that is all in installed packages, such as the user's own.
constexpr int kInnermostShown = 6;

std::string FormatFrame(const Frame& frame, std::string_view indent) {
  return fmt::format("{}File \"{}\", line {}, in {}\n", indent, Printable(frame.file), frame.line,
                     Printable(frame.function)) +
         (frame.source.empty() ? "" : fmt::format("{}  {}\n", indent, Printable(frame.source)));
}

}  // namespace

std::string FormatFrames(const std::vector<Frame>& frames, std::string_view indent,
                         Libraries libraries) {
  const auto is_users = [](const Frame& frame) { return LibraryOf(frame.file).empty(); };
  const int always_shown = libraries == Libraries::kInFull         ? INT_MAX
                           : std::ranges::any_of(frames, is_users) ? 1
                                                                   : kInnermostShown;
  const auto is_shown = [&](int at) { return at < always_shown || is_users(frames[at]); };
  std::string text;
  for (int at = static_cast<int>(frames.size()) - 1; at >= 0;) {
    if (is_shown(at) || is_shown(at - 1)) {
      text += FormatFrame(frames[at--], indent);
      continue;
    }
    std::vector<std::string> names;
    const int first = at;
    for (; !is_shown(at); --at) {
      const std::string name = Printable(LibraryOf(frames[at].file));
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
    text += fmt::format("{}[{} frames in {}]\n", indent, first - at, JoinSome(names, names.size()));
  }
  return text;
}

std::string WhyNoStack(const PythonStack& loader) {
  return fmt::format("pid {} shows no stack: {}", loader.pid, Describe(loader.problem));
}

std::string FormatLoaders(const RankStack& stack, std::string_view indent, Libraries libraries) {
  std::map<std::vector<Frame>, int> alike;
  std::string text;
  for (const PythonStack& loader : stack.loaders) {
    if (loader.frames.empty()) {
      text += fmt::format("{}Its loader worker with {}\n", indent, WhyNoStack(loader));
    } else {
      ++alike[loader.frames];
    }
  }
  for (const auto& [frames, count] : alike) {
    // Of several at work, it is not known which has the batch that is wanted next.
    text += stack.loaders.size() == 1
                ? fmt::format("{}It waits for a loader worker, which is here:\n", indent)
                : fmt::format("{}Of its {} loader workers at work, {} {} here:\n", indent,
                              stack.loaders.size(), count, count == 1 ? "is" : "are");
    text += FormatFrames(frames, std::string(indent) + "  ", libraries);
  }
  return text;
}

std::string FormatStack(const RankStack& stack, Libraries libraries) {
  if (stack.frames.empty()) return fmt::format("    (no stack: {})\n", Describe(stack.problem));
  return FormatFrames(stack.frames, "    ", libraries) + FormatLoaders(stack, "    ", libraries);
}

std::string FormatStackGroups(const std::vector<RankStack>& stacks, Libraries libraries) {
  struct Group {
    std::set<int> ranks;
    const RankStack* first = nullptr;
    std::string text;
  };
  std::map<std::string, Group> by_text;
  for (const RankStack& stack : stacks) {
    const std::string text = FormatStack(stack, libraries);
    by_text.try_emplace(text, Group{{}, &stack, text}).first->second.ranks.insert(stack.rank);
  }
  std::vector<Group> groups;
  groups.reserve(by_text.size());
  for (auto& [text, group] : by_text) groups.push_back(std::move(group));
  std::ranges::sort(groups, {}, [](const Group& group) {
    return std::pair(-std::ssize(group.ranks), *group.ranks.begin());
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

std::string FormatHungStacks(const std::vector<RankStack>& stacks, bool is_command) {
  return is_command && stacks.size() == 1 ? FormatStack(stacks[0]) : FormatStackGroups(stacks);
}

std::string Describe(StackProblem problem) {
  using enum StackProblem;
  switch (problem) {
    case kNone:
      return "";
    case kNoAgent:
      return "it runs no Python with rankrun's agent";
    case kStopped:
      return "it is stopped";
    case kInKernel:
      return "it is stuck in the kernel, as on a dead disk or driver";
    case kClosedSocket:
      return "it has closed the agent's socket";
    case kExited:
      return "it has exited";
    case kNoAnswer:
      return "it does not answer, as when native code keeps Python's GIL";
    case kNoFrames:
      return "its main thread runs no Python code, as in a native exit handler";
    case kHasFinished:
      return "it has come to its end";

    case kInCollectives:
      return "it keeps entering collectives";
  }
  return {};
}

}  // namespace rankrun
