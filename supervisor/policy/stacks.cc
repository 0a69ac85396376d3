#include "supervisor/policy/stacks.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"

namespace rankrun {
namespace {

constexpr size_t kMostGroups = 16;
constexpr std::string_view kWaitingFiles[] = {"/torch/distributed/", "/torch/nn/parallel/",
                                              "/torch/autograd/", "/torch/cuda/",
                                              "/torch/futures/"};
constexpr std::string_view kWaitingCalls[] = {
    "wait(",  "is_completed(", "barrier", "synchronize(", "all_reduce", "allreduce", "broadcast",
    "gather", "allgather",     "store.",  "item(",        "cpu(",       "tolist("};

// Not in a comment, and not as the end of a longer word.
bool Calls(std::string_view line, std::string_view call) {
  line = line.substr(0, line.find(" #"));
  for (size_t at = line.find(call); at != std::string_view::npos; at = line.find(call, at + 1)) {
    if (at == 0 || std::isalpha(static_cast<unsigned char>(line[at - 1])) == 0) return true;
  }
  return false;
}

}  // namespace

std::vector<Frame> ParseFaulthandlerDump(std::string_view text) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  constexpr std::string_view kIn = " in ";
  std::vector<Frame> frames;
  for (const std::string_view row : Split(text, '\n')) {
    const size_t line = row.rfind(kLine);
    if (!row.starts_with(kFile) || line == std::string_view::npos || line < kFile.size()) continue;
    const std::string_view rest = row.substr(line + kLine.size());
    const size_t in = rest.find(kIn);
    if (in == std::string_view::npos) continue;
    if (Contains(row, "/rankrun/warm_start.py\"")) break;
    frames.push_back({std::string(row.substr(kFile.size(), line - kFile.size())),
                      ToNumber<int>(rest.substr(0, in)).value_or(0),
                      std::string(rest.substr(in + kIn.size()))});
  }
  return frames;
}

bool MayWaitForPeers(const std::vector<Frame>& frames) {
  if (frames.empty()) return true;
  const Frame& innermost = frames[0];
  return std::ranges::any_of(kWaitingFiles,
                             [&](auto part) { return Contains(innermost.file, part); }) ||
         std::ranges::any_of(kWaitingCalls,
                             [&](auto part) { return Calls(innermost.source, part); });
}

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

}  // namespace rankrun
