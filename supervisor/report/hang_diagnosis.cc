#include "supervisor/report/hang_diagnosis.h"

#include <utility>

#include "base/exit_codes.h"
#include "base/result.h"
#include "base/text.h"
#include "supervisor/report/stack_format.h"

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
  const RankStack& culprit = hang.culprit.stack;
  const std::set<int>& late = hang.late_heartbeats;
  const std::string symptom = late.empty()
                                  ? "no rank has made progress"
                                  : fmt::format("no heartbeat from rank{} {}",
                                                late.size() > 1 ? "s" : "", FormatRanges(late, 8));
  const std::string stack = FormatFrames(culprit.frames, "  ") + FormatLoaders(culprit, "  ");
  Cause cause{.kind = CauseKind::kHang,
              .exit_code = kExitHung,
              .rank = culprit.rank,
              .local_rank = hang.culprit.local_rank,
              .host = culprit.host,
              .pid = culprit.pid,
              .what = "hung",
              .details = {{"hang", fmt::format("{} for {} (--hang-timeout)", symptom,
                                               FormatDuration(hang.timeout))},
                          {"why", WhyThisRank(hang)}},
              .traceback = stack.empty() ? ""
                                         : "Stack (most recent call last):\n" +
                                               stack.substr(0, stack.size() - 1)};
  if (hang.culprit.is_inner) cause.inner_local_rank = std::exchange(cause.local_rank, 0);
  return cause;
}

std::string FormatHungStacks(const std::vector<RankStack>& stacks, bool has_ranks) {
  return has_ranks || stacks.size() > 1 ? FormatStackGroups(stacks) : FormatStack(stacks.at(0));
}

std::string DescribeHungJob(const std::string& stacks, bool has_ranks) {
  return fmt::format("the job has hung; {} here:\n{}",
                     has_ranks ? "its ranks are" : "the command is",
                     stacks.substr(0, stacks.size() - 1));
}

std::string DescribeLastRank(int rank, const std::string& host, int pid, Duration alone_for) {
  return fmt::format(
      "rank {} ({}, pid {}) is still running, and all its peers have exited 0, the first over {} "
      "ago; see where it is with rankrun stacks",
      rank, Printable(host), pid, FormatDuration(alone_for));
}

}  // namespace rankrun
