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

// "all_reduce #12 of 1,024 float32".
std::string NameOf(const Collective& call) {
  std::string text = call.name.empty() ? "collective" : Printable(call.name);
  if (call.number > 0) text += " #" + WithCommas(call.number);
  if (call.elements)
    text += fmt::format(" of {} {}", WithCommas(*call.elements), Printable(call.dtype));
  if (call.peer)
    text += fmt::format(" {} rank {}", call.name == "send" ? "to" : "from", *call.peer);
  return text;
}

// "train.py:31, through lightning's _sync_ddp". NCCL's calls return at once, so the rank may be
// further.
std::string OriginOf(const RanksAlike& alike) {
  const Collective& call = alike.call;
  const bool has_origin = !call.origin.empty() && !call.is_of_backward;
  const std::vector<Frame>& frames = has_origin ? call.origin : alike.stack.frames;
  const bool is_further =
      !has_origin && IsOfNccl(call.group) && (call.is_recorded || call.name.empty());
  std::vector<std::string> parts;
  if (call.is_of_backward) parts.emplace_back("from the backward pass");
  if (!frames.empty()) parts.push_back((is_further ? "now at " : "") + PlaceOf(frames));
  if (const std::string library = frames.empty() ? "" : LibraryOf(frames[0].file);
      !is_further && !library.empty() && library != "torch")
    parts.push_back(Printable(fmt::format("through {} in {}", frames[0].function, library)));
  return Join(parts, ", ");
}

std::string WaitOf(const RanksAlike& alike, bool goes_on) {
  const std::string origin = OriginOf(alike);
  return fmt::format("{}waited {} in {}{}{}",
                     !goes_on                  ? ""
                     : alike.ranks.size() == 1 ? "has "
                                               : "have ",
                     FormatDuration(alike.waited), NameOf(alike.call),
                     origin.empty() ? "" : " (" + origin + ")",
                     alike.call.label.empty() ? "" : " of group " + Printable(alike.call.label));
}

std::string AbsenceOf(const RanksAlike& alike) {
  const bool is_one = alike.ranks.size() == 1;
  const std::string gpu = !is_one     ? "their GPUs"
                          : alike.gpu ? fmt::format("GPU {}", *alike.gpu)
                                      : "its GPU";
  if (alike.stack.problem == StackProblem::kHasFinished)
    return is_one ? "has come to its end" : "have come to their end";
  if (alike.stack.frames.empty())
    return fmt::format("show{} no stack: {}", is_one ? "s" : "", Describe(alike.stack.problem));
  const bool waits_for_gpu = alike.waits_for_gpu && !WaitsForLoader(alike.stack.frames);
  return fmt::format("{} {}{}", is_one ? "is" : "are", WhereItIs(alike.stack),
                     waits_for_gpu ? ", with unfinished work on " + gpu : "");
}

std::string DescribeLock(const Frame& frame) {
  return frame.is_lock_stale ? frame.lock +
                                   " is older than these ranks; unless another job is building "
                                   "there, a run that died has left it, so delete it"
                             : frame.lock + " is the lock that is waited for";
}

const char* TextOf(Standstill::Reason reason) {
  using enum Standstill::Reason;
  switch (reason) {
    case kHasFinished:
      return "the ranks may disagree on how many steps there are, as when one has more batches";
    case kGpuIsLate:
      return "it has issued the call, but its GPU has not reached it: earlier work there has not "
             "ended";
    case kSomeAreElsewhere:
      return "not all ranks have come to the same call; see whether each of them should make it";
    case kSomeAreUnseen:
      return "they may wait for ranks that rankrun has not heard from";
    case kCircle:
      return "each waits for a rank that waits in another call, as when their order or number "
             "differs";
    case kDifferentCalls:
      return "the ranks are in different calls, as when only some take a branch or have a batch "
             "left";
    case kDifferentSizes:
      return "the ranks pass different sizes or types to the same call";
    case kAllHaveIssued:
      return "all have issued the call, so either one's GPU has not reached it, or its data does "
             "not get through";
    case kNoGpuHasStarted:
      return "all have issued the call, and no GPU has reached it: earlier work there has not "
             "ended";
    case kAllHaveStarted:
      return "all have started the call, and it does not end: look at the network between them";
    default:
      return "";
  }
}

}  // namespace

void Word(const HangTimeout& fact, Account& account) {
  const std::string symptom = fact.late_heartbeats.empty()
                                  ? "no rank has made progress"
                                  : "no heartbeat from " + RanksNamed(fact.late_heartbeats, 8);
  account.what = "hung";
  account.Add("hang", fact.is_early
                          ? "this wait can never end, so --hang-timeout has acted at once"
                          : fmt::format("{} for {} (--hang-timeout{})", symptom,
                                        FormatDuration(fact.timeout),
                                        fact.is_learnt ? " auto, learnt from the job's pace" : ""));
}

void Word(const PauseAndTimeout& fact, Account& account) {
  account.what = "did not survive a pause";
  account.Add("why", Describe(fact));
}

void Word(const Standstill& fact, Account& account) {
  using enum Standstill::End;
  const bool goes_on = fact.end == kNone;
  account.what = fact.reason == Standstill::Reason::kHasFinished
                     ? "came to its end before its peers"
                 : !goes_on           ? "hung"
                 : fact.has_culprit() ? "keeps its peers waiting"
                                      : "stands still";
  if (fact.end == kTimeout) account.Add("hang", "PyTorch's timeout ended the ranks that waited");

  const auto add = [&](const char* label, const RanksAlike& alike, const std::string& text) {
    account.Add(label, fmt::format("{} {}", RanksNamed(alike.ranks, 6),
                                   alike.other_places > 0
                                       ? "at " + Counted(alike.other_places, "more place")
                                       : text));
  };
  const auto is_of_nccl = [](const RanksAlike& one) { return IsOfNccl(one.call.group); };
  for (const RanksAlike& alike : fact.waiting) {
    const bool is_odd = !is_of_nccl(alike) && std::ranges::any_of(fact.waiting, is_of_nccl);
    add("waiting", alike,
        WaitOf(alike, goes_on) + (is_odd ? ", on the CPU and not over NCCL" : ""));
  }
  for (const RanksAlike& alike : fact.behind) add("behind", alike, WaitOf(alike, goes_on));
  for (const RanksAlike& alike : fact.elsewhere)
    add(fact.has_culprit()     ? "absent"
        : fact.waiting.empty() ? "where"
                               : "others",
        alike, AbsenceOf(alike));
  for (const RanksAlike& alike : fact.elsewhere) {
    if (const Frame* frame = LockWaitIn(alike.stack.frames))
      account.Add("lock", DescribeLock(*frame));
  }
  const bool have_finished = fact.reason == Standstill::Reason::kSomeAreElsewhere &&
                             !fact.elsewhere.empty() &&
                             fact.elsewhere[0].stack.problem == StackProblem::kHasFinished;
  const std::string why = TextOf(have_finished ? Standstill::Reason::kHasFinished : fact.reason);
  if (!why.empty()) account.Add("why", why);
  if (fact.lacks_recorder) {
    account.Add("try", "PyTorch 2.7 or later, with its flight recorder on, would name the calls");
  } else if (fact.reason == Standstill::Reason::kAllHaveIssued) {
    account.Add("try", "TORCH_NCCL_ENABLE_TIMING=1 would tell which, and name the GPU");
  } else if (fact.end == kRankrun && fact.reason != Standstill::Reason::kGpuIsLate &&
             std::ranges::any_of(fact.elsewhere, &RanksAlike::waits_for_gpu)) {
    account.Add("try",
                "a longer --hang-timeout, if the job queues that much work before it waits for it");
  }
  if (!fact.dump.empty())
    account.Add("dump", fmt::format("PyTorch has written {}, and the like for each rank",
                                    Printable(fact.dump)));
}

void Word(const RankStack& fact, Account& account) {
  const std::string text = FormatFrames(fact.frames, "  ") + FormatLoaders(fact, "  ");
  if (!text.empty())
    account.traceback = "Stack (most recent call last):\n" + text.substr(0, text.size() - 1);
}

std::string Describe(const PauseAndTimeout& found) {
  const std::string timeout = FormatDuration(found.timeout);
  return found.paused ? fmt::format(
                            "the pause of {} has outlasted PyTorch's timeout of {}, which ends "
                            "ranks that were in a collective",
                            FormatDuration(*found.paused), timeout)
                      : fmt::format(
                            "PyTorch's timeout runs on in a pause, so the job may fail unless it "
                            "is resumed within {}",
                            timeout);
}

std::string Describe(const StaleLock& found) {
  return fmt::format("rank {} waits for a lock: {}", found.rank, DescribeLock(found.frame));
}

std::string Describe(const LastRank& found) {
  return fmt::format(
      "rank {} ({}, pid {}) is still running, and all its peers have exited 0, the first over {} "
      "ago; see where it is with rankrun stacks",
      found.id.rank, Printable(found.id.host), found.id.pid, FormatDuration(found.alone_for));
}

}  // namespace rankrun
