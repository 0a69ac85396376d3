#include "supervisor/report/stall_diagnosis.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/exit_codes.h"
#include "base/result.h"
#include "base/text.h"
#include "supervisor/report/stack_format.h"

namespace rankrun {

namespace {

constexpr size_t kMostPlaces = 4;

using Ranks = std::vector<const HangSample*>;

CollectiveState StateOf(const HangSample& sample) {
  return sample.collectives.value_or(CollectiveState());
}

std::string Subject(const Ranks& ranks) {
  std::set<int> numbers;
  for (const HangSample* one : ranks) numbers.insert(one->stack.rank);
  return fmt::format("rank{} {}", ranks.size() > 1 ? "s" : "", FormatRanges(numbers, 6));
}

std::string PlaceOf(const std::vector<Frame>& frames) {
  return frames.empty() ? "" : FormatPlace(InnermostOwn(frames).file, InnermostOwn(frames).line);
}

// "all_reduce #12 of 1,024 float32". The number and the peer are left out where the ranks differ.
std::string CallOf(const Ranks& ranks, bool with_size) {
  const Collective call = StateOf(*ranks[0]).call;
  std::string text = call.name;
  if (call.number > 0 && std::ranges::all_of(ranks, [&](const HangSample* one) {
        return StateOf(*one).call.number == call.number;
      }))
    text += " #" + WithCommas(call.number);
  if (with_size && call.elements)
    text += fmt::format(" of {} {}", WithCommas(*call.elements), call.dtype);
  if (call.peer && std::ranges::all_of(ranks, [&](const HangSample* one) {
        return StateOf(*one).call.peer == call.peer;
      }))
    text += fmt::format(" {} rank {}", call.name == "send" ? "to" : "from", *call.peer);
  return text;
}

// One line for the ranks that have the same key, the largest groups first.
template <typename Key, typename Line>
void AddLines(const char* label, const std::vector<HangSample>& samples, Key key_of, Line line_of,
              std::vector<Detail>& details) {
  std::map<std::string, Ranks> by_key;
  for (const HangSample& sample : samples) by_key[key_of(sample)].push_back(&sample);
  std::vector<Ranks> groups;
  groups.reserve(by_key.size());
  for (auto& [key, ranks] : by_key) groups.push_back(std::move(ranks));
  std::ranges::sort(groups, {}, [](const Ranks& ranks) {
    return std::pair(-std::ssize(ranks), ranks[0]->stack.rank);
  });
  // The odd one out is the one to look at.
  if (groups.size() > kMostPlaces) std::swap(groups[kMostPlaces - 1], groups.back());
  Ranks rest;
  for (size_t at = 0; at < groups.size(); ++at) {
    if (at < kMostPlaces) {
      details.push_back({label, Subject(groups[at]) + " " + line_of(groups[at])});
    } else {
      rest.insert(rest.end(), groups[at].begin(), groups[at].end());
    }
  }
  if (!rest.empty()) {
    details.push_back({label, fmt::format("{} at {}", Subject(rest),
                                          Counted(groups.size() - kMostPlaces, "more place"))});
  }
}

void AddAbsent(const char* label, const std::vector<HangSample>& samples,
               std::vector<Detail>& details) {
  const auto key_of = [](const HangSample& one) {
    return one.stack.frames.empty() ? one.stack.problem : WhereItIs(one);
  };
  const auto line_of = [](const Ranks& ranks) {
    const HangSample& first = *ranks[0];
    const bool is_one = ranks.size() == 1;
    if (first.stack.frames.empty())
      return fmt::format("show{} no stack: {}", is_one ? "s" : "", first.stack.problem);
    return fmt::format("{} {}", is_one ? "is" : "are", WhereItIs(first));
  };
  AddLines(label, samples, key_of, line_of, details);
}

std::string SizeOf(const Collective& call) {
  return fmt::format("{} {}", call.elements.value_or(0), call.dtype);
}

// Why no rank is named.
std::string Disagreement(const Stall& stall, bool sizes_differ) {
  std::set<std::string> names;
  bool all_are_point_to_point = true;
  for (const HangSample& sample : stall.waiting) {
    const Collective call = StateOf(sample).call;
    if (!call.name.empty()) names.insert(call.name);
    all_are_point_to_point &= call.is_point_to_point();
  }
  if (!stall.others.empty())
    return "not all ranks have come to the same call; see whether each of them should make it";
  if (all_are_point_to_point) return "each waits for a send or recv that its peer has not come to";
  if (names.size() > 1)
    return "the ranks are in different calls, as when only some take a branch or have a batch left";
  if (sizes_differ) return "the ranks pass different sizes to the same call";
  return "no rank that rankrun sees is missing: look at the groups that they use, and the network";
}

}  // namespace

std::string WhereItIs(const HangSample& sample) {
  const RankStack& stack = sample.stack;
  std::string text = "at " + PlaceOf(stack.frames);
  if (!WaitsForLoader(stack.frames)) return text;
  const auto frozen = std::ranges::find_if(
      stack.loaders, [](const LoaderStack& one) { return one.frames.empty(); });
  if (frozen != stack.loaders.end())
    return fmt::format("{}, waiting for a batch; its loader worker with {}", text,
                       WhyNoStack(*frozen));
  std::set<std::string> places;
  for (const LoaderStack& loader : stack.loaders) places.insert(PlaceOf(loader.frames));
  if (places.size() > 1) {
    return fmt::format("{}, waiting for its loader workers, which are at {}", text,
                       JoinSome({places.begin(), places.end()}, places.size()));
  }
  text += ", waiting for its loader worker";
  if (places.empty()) return text;
  const std::string& source = InnermostOwn(stack.loaders[0].frames).source;
  return fmt::format("{}, which is at {}{}", text, *places.begin(),
                     source.empty() ? "" : ": " + source);
}

Cause OfHungRank(Cause cause, const HangSample& rank) {
  const RankStack& stack = rank.stack;
  cause.rank = stack.rank;
  cause.local_rank = rank.is_inner ? 0 : rank.local_rank;
  if (rank.is_inner) cause.inner_local_rank = rank.local_rank;
  cause.host = stack.host;
  cause.pid = stack.pid;
  const std::string text = FormatFrames(stack.frames, "  ") + FormatLoaders(stack, "  ");
  if (!text.empty())
    cause.traceback = "Stack (most recent call last):\n" + text.substr(0, text.size() - 1);
  return cause;
}

Cause Describe(const Stall& stall, StallEnd end) {
  const bool goes_on = end == StallEnd::kNone;
  Cause cause{.kind = CauseKind::kHang,
              .exit_code = kExitHung,
              .what = !goes_on                 ? "hung"
                      : stall.culprits.empty() ? "stands still"
                                               : "keeps its peers waiting"};
  if (end == StallEnd::kTimeout)
    cause.details.push_back({"hang", "PyTorch's timeout ended the ranks that waited"});
  if (end == StallEnd::kAbort)
    cause.details.push_back(
        {"hang", "a waiting rank aborted, as at the timeout of NCCL's watchdog"});

  std::map<std::string, std::set<std::string>> sizes;
  for (const HangSample& sample : stall.waiting)
    sizes[StateOf(sample).call.name].insert(SizeOf(StateOf(sample).call));
  const bool sizes_differ = stall.culprits.empty() && std::ranges::any_of(sizes, [](auto& call) {
                              return call.second.size() > 1;
                            });
  const auto key_of = [&](const HangSample& one) {
    const Collective call = StateOf(one).call;
    const std::vector<Frame>& frames = one.stack.frames;
    // Ranks that poll for one collective are met at any line of their loop.
    const bool polls = call.number > 0 && !frames.empty() && LibraryOf(frames[0].file).empty() &&
                       !call.is_explicit;
    return call.name + (sizes_differ ? SizeOf(call) : "") +
           (polls ? frames[0].file + frames[0].function : PlaceOf(frames));
  };
  const auto line_of = [&](const Ranks& ranks) {
    Duration longest{};
    for (const HangSample* one : ranks) longest = std::max(longest, StateOf(*one).stayed_for);
    const std::string call = CallOf(ranks, sizes_differ);
    const std::string place = PlaceOf(ranks[0]->stack.frames);
    return fmt::format("{}waited {}{}",
                       !goes_on            ? ""
                       : ranks.size() == 1 ? "has "
                                           : "have ",
                       FormatDuration(longest),
                       call.empty() ? " at " + place : fmt::format(" in {} ({})", call, place));
  };
  AddLines("waiting", stall.waiting, key_of, line_of, cause.details);
  AddAbsent("absent", stall.culprits, cause.details);
  if (stall.culprits.empty()) {
    AddAbsent("others", stall.others, cause.details);
    cause.details.push_back({"why", Disagreement(stall, sizes_differ)});
    return cause;
  }
  if (stall.culprits[0].fate == HangSample::Fate::kFinished) {
    cause.what = "came to its end before its peers";
    cause.details.push_back({"why", "the ranks may disagree on how many steps there are"});
  }
  return OfHungRank(std::move(cause), stall.culprits[0]);
}

}  // namespace rankrun
