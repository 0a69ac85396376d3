#include "base/result.h"
#include "base/text.h"
#include "supervisor/report/stack_format.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

// Completes "it is", for a rank that waits for no peer.
std::string WhereItIs(const RankStack& stack) {
  std::string text = "at " + PlaceOf(stack.frames);
  if (!WaitsForLoader(stack.frames)) return text;
  const auto frozen = std::ranges::find_if(
      stack.loaders, [](const PythonStack& one) { return one.frames.empty(); });
  if (frozen != stack.loaders.end())
    return fmt::format("{}, waiting for a batch; its loader worker with {}", text,
                       WhyNoStack(*frozen));
  std::set<std::string> places;
  for (const PythonStack& loader : stack.loaders) places.insert(PlaceOf(loader.frames));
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

std::string WhyThisRank(const Suspect& suspect) {
  using enum Suspect::Sign;
  const std::string likely = "it is the likely culprit: ";
  switch (suspect.sign) {
    case kFrozen:
      return Describe(suspect.sample.stack.problem);
    case kOnlyRank:
      return suspect.sample.busy ? "it is busy" : "it uses no CPU";
    case kSameStacks:
      return suspect.sample.stack.frames.empty()
                 ? "without Python stacks, no rank stands out"
                 : "all ranks are at the same line, so none stands out";
    case kRarestStack:
      return "no rank is in a collective, and this one has the rarest stack";
    case kNoneInCollective:
      return "no rank is in a collective, and none stands out";
    case kPeersSpin:
      return likely + "it is in no collective, while its peers spin";
    case kPeersWait:
      return likely + "it is in no collective, while its peers wait";
    case kWaitsElsewhere:
      return likely +
             "it waits at another place than its peers, so they may disagree on the next "
             "collective";
  }
  return {};
}

// "all_reduce #12 of 1,024 float32".
std::string NameOf(const Collective& call) {
  std::string text = call.name;
  if (call.number > 0) text += " #" + WithCommas(call.number);
  if (call.elements) text += fmt::format(" of {} {}", WithCommas(*call.elements), call.dtype);
  if (call.peer)
    text += fmt::format(" {} rank {}", call.name == "send" ? "to" : "from", *call.peer);
  return text;
}

std::string WaitOf(const RanksAlike& alike, bool goes_on) {
  const std::string call = NameOf(alike.call);
  const std::string place = PlaceOf(alike.stack.frames);
  return fmt::format("{}waited {}{}",
                     !goes_on                  ? ""
                     : alike.ranks.size() == 1 ? "has "
                                               : "have ",
                     FormatDuration(alike.waited),
                     call.empty() ? " at " + place : fmt::format(" in {} ({})", call, place));
}

std::string AbsenceOf(const RanksAlike& alike) {
  const bool is_one = alike.ranks.size() == 1;
  return alike.stack.frames.empty()
             ? fmt::format("show{} no stack: {}", is_one ? "s" : "", Describe(alike.stack.problem))
             : fmt::format("{} {}", is_one ? "is" : "are", WhereItIs(alike.stack));
}

const char* TextOf(Standstill::Reason reason) {
  using enum Standstill::Reason;
  switch (reason) {
    case kCulpritHasFinished:
      return "the ranks may disagree on how many steps there are";
    case kSomeAreElsewhere:
      return "not all ranks have come to the same call; see whether each of them should make it";
    case kUnmatchedTransfers:
      return "each waits for a send or recv that its peer has not come to";
    case kDifferentCalls:
      return "the ranks are in different calls, as when only some take a branch or have a batch "
             "left";
    case kDifferentSizes:
      return "the ranks pass different sizes to the same call";
    default:
      return "no rank that rankrun sees is missing: look at the groups that they use, and the "
             "network";
  }
}

}  // namespace

void Word(const HangTimeout& fact, Account& account) {
  const std::string symptom = fact.late_heartbeats.empty()
                                  ? "no rank has made progress"
                                  : "no heartbeat from " + RanksNamed(fact.late_heartbeats, 8);
  account.what = "hung";
  account.Add("hang",
              fmt::format("{} for {} (--hang-timeout)", symptom, FormatDuration(fact.timeout)));
}

void Word(const Suspect& fact, Account& account) {
  const RankStack& stack = fact.sample.stack;
  account.Add("why", WhyThisRank(fact));
  if (WaitsForLoader(stack.frames))
    account.Add("worker", fmt::format("rank {} is {}", stack.rank, WhereItIs(stack)));
}

void Word(const Standstill& fact, Account& account) {
  using enum Standstill::End;
  const bool goes_on = fact.end == kNone;
  account.what = fact.reason == Standstill::Reason::kCulpritHasFinished
                     ? "came to its end before its peers"
                 : !goes_on           ? "hung"
                 : fact.has_culprit() ? "keeps its peers waiting"
                                      : "stands still";
  if (fact.end == kTimeout) account.Add("hang", "PyTorch's timeout ended the ranks that waited");
  if (fact.end == kAbort)
    account.Add("hang", "a waiting rank aborted, as at the timeout of NCCL's watchdog");
  const auto add = [&](const char* label, const RanksAlike& alike, const std::string& text) {
    account.Add(label, fmt::format("{} {}", RanksNamed(alike.ranks, 6),
                                   alike.other_places > 0
                                       ? "at " + Counted(alike.other_places, "more place")
                                       : text));
  };
  for (const RanksAlike& alike : fact.waiting) add("waiting", alike, WaitOf(alike, goes_on));
  for (const RanksAlike& alike : fact.elsewhere)
    add(fact.has_culprit() ? "absent" : "others", alike, AbsenceOf(alike));
  if (fact.reason != Standstill::Reason::kCulprit) account.Add("why", TextOf(fact.reason));
}

void Word(const RankStack& fact, Account& account) {
  const std::string text = FormatFrames(fact.frames, "  ") + FormatLoaders(fact, "  ");
  if (!text.empty())
    account.traceback = "Stack (most recent call last):\n" + text.substr(0, text.size() - 1);
}

std::string Describe(const LastRank& found) {
  return fmt::format(
      "rank {} ({}, pid {}) is still running, and all its peers have exited 0, the first over {} "
      "ago; see where it is with rankrun stacks",
      found.id.rank, Printable(found.id.host), found.id.pid, FormatDuration(found.alone_for));
}

}  // namespace rankrun
