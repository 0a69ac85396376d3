#include "supervisor/report/hang_diagnosis.h"

#include "base/exit_codes.h"
#include "base/result.h"
#include "base/text.h"
#include "supervisor/report/stack_format.h"
#include "supervisor/report/stall_diagnosis.h"

namespace rankrun {

namespace {

std::string WhyThisRank(const Hang& hang) {
  using enum Hang::Sign;
  const std::string likely = "it is the likely culprit: ";
  switch (hang.sign) {
    case kFrozen:
      return hang.culprit.stack.problem;
    case kOnlyRank:
      return hang.culprit.busy ? "it is busy" : "it uses no CPU";
    case kSameStacks:
      return hang.culprit.stack.frames.empty()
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

}  // namespace

Cause Describe(const Hang& hang) {
  const std::set<int>& late = hang.late_heartbeats;
  const std::string symptom = late.empty()
                                  ? "no rank has made progress"
                                  : fmt::format("no heartbeat from rank{} {}",
                                                late.size() > 1 ? "s" : "", FormatRanges(late, 8));
  Cause cause{.kind = CauseKind::kHang, .exit_code = kExitHung, .what = "hung"};
  if (hang.stall) {
    cause = Describe(*hang.stall, StallEnd::kRankrun);
  } else {
    cause.details.push_back({"why", WhyThisRank(hang)});
    if (const RankStack& stack = hang.culprit.stack; WaitsForLoader(stack.frames)) {
      cause.details.push_back(
          {"worker", fmt::format("rank {} is {}", stack.rank, WhereItIs(hang.culprit))});
    }
    const bool stands_out =
        hang.sign != Hang::Sign::kSameStacks && hang.sign != Hang::Sign::kNoneInCollective;
    if (stands_out || !late.empty() || !hang.culprit.collectives)
      cause = OfHungRank(std::move(cause), hang.culprit);
  }
  cause.details.insert(
      cause.details.begin(),
      {"hang", fmt::format("{} for {} (--hang-timeout)", symptom, FormatDuration(hang.timeout))});
  return cause;
}

std::string FormatHungStacks(const std::vector<RankStack>& stacks, bool has_ranks) {
  return has_ranks || stacks.size() > 1 ? FormatStackGroups(stacks) : FormatStack(stacks.at(0));
}

std::string DescribeHungJob(const std::string& stacks, bool has_ranks, bool is_stopped) {
  return fmt::format(
      "the job {}; {} here:\n{}", is_stopped ? "is stopped while it stands still" : "has hung",
      has_ranks ? "its ranks are" : "the command is", stacks.substr(0, stacks.size() - 1));
}

std::string DescribeLastRank(int rank, const std::string& host, int pid, Duration alone_for) {
  return fmt::format(
      "rank {} ({}, pid {}) is still running, and all its peers have exited 0, the first over {} "
      "ago; see where it is with rankrun stacks",
      rank, Printable(host), pid, FormatDuration(alone_for));
}

}  // namespace rankrun
