#pragma once

// All the words for what diagnosis finds.

#include "supervisor/model/step.h"
#include "supervisor/report/wording/pace.h"

namespace rankrun {

// A cause in words.
struct Account {
  CauseKind kind = CauseKind::kExit;
  int exit_code = 1;
  std::optional<RankId> rank;
  std::string host;
  std::optional<Duration> after;
  std::string what;  // completes "rank 2 ...", or "the job ..." if there is no rank
  std::vector<Detail> details;
  std::string traceback;
  FailureClass failure_class = FailureClass::kUnknown;
  std::string known_as;  // its row among the known failures
  std::string error;     // in one line, if its traceback does not end in it

  void Add(std::string label, std::string text) {
    details.push_back({std::move(label), std::move(text)});
  }
};

Account AccountOf(const Cause& cause);
// The name in reports.
std::string_view NameOf(CauseKind kind);
std::string_view NameOf(FailureClass failure_class);
// Its error in one line. Empty if it has none.
std::string ErrorLineOf(const Account& account);

// Each fact adds its lines, and may say what happened.
void Word(const Interrupted& fact, Account& account);
void Word(const NodeLost& fact, Account& account);
void Word(const Ending& fact, Account& account);
void Word(const BareSignal& fact, Account& account);
void Word(const NotStarted& fact, Account& account);
void Word(const DeadKeeper& fact, Account& account);
void Word(const CrashedLoader& fact, Account& account);
void Word(const DeadLoader& fact, Account& account);
void Word(const Recognised& fact, Account& account);
void Word(const LastWords& fact, Account& account);
void Word(const Fellows& fact, Account& account);
void Word(const ExistingFile& fact, Account& account);
void Word(const SharedFile& fact, Account& account);
void Word(const FailedWrite& fact, Account& account);
void Word(const ShmUse& fact, Account& account);
void Word(const ExpiredTimer& fact, Account& account);

void Word(const EarlyExit& fact, Account& account);
void Word(const UnreadTraceback& fact, Account& account);
void Word(const GroupProblem& fact, Account& account);
void Word(const UnreachablePeer& fact, Account& account);
void Word(const SlowPreflight& fact, Account& account);
void Word(const FailedPreflight& fact, Account& account);
void Word(const CudaOom& fact, Account& account);
void Word(const Xid& fact, Account& account);
void Word(const RanksGpu& fact, Account& account);
void Word(const GpuLayout& fact, Account& account);
void Word(const LogQuote& fact, Account& account);
void Word(const LogStop& fact, Account& account);
void Word(const LogTimeouts& fact, Account& account);
void Word(const LogGap& fact, Account& account);
void Word(const BudgetCrossed& fact, Account& account);
void Word(const OutgrowsSaves& fact, Account& account);
void Word(const LeakFound& fact, Account& account);
void Word(const Shortage& fact, Account& account);
void Word(const OomKill& fact, Account& account);
void Word(const RenewalDue& fact, Account& account);
void Word(const HiddenProcess& fact, Account& account);
void Word(const StateDeleted& fact, Account& account);
void Word(const Overwrite& fact, Account& account);
void Word(const AwaitedSave& fact, Account& account);
void Word(const FreshSave& fact, Account& account);
void Word(const SharedWrite& fact, Account& account);
void Word(const SaveNews& fact, Account& account);
void Word(const HangTimeout& fact, Account& account);
void Word(const PauseAndTimeout& fact, Account& account);
void Word(const Standstill& fact, Account& account);

void Word(const RankStack& fact, Account& account);
void Word(const Straggler& fact, Account& account);
void Word(const StuckExit& fact, Account& account);

// Findings that are one message.
std::string Describe(const RenewalAnswer& found);
std::string Describe(const VramUnenforced& found);
std::string Describe(const BusyGpu& found);
std::string Describe(const Xid& found);
std::string Describe(const HeldGpuMemory& found);
std::string Describe(const UnattributedGpuMemory& found);
std::string Describe(const NoCheckpointHandler& found);
std::string Describe(const NotResumed& found);
std::string Describe(const Overwrite& found);
std::string Describe(const UnkeptSave& found);
std::vector<std::string> Describe(const Mending& done, const SaveNews& news);
std::string Describe(const OutlastedCheckpointSignal& found);
std::string Describe(const LastRank& found);
std::string Describe(const StaleLock& found);
std::string Describe(const PauseAndTimeout& found);
std::string Describe(const GroupProblem& found);
std::string Describe(const MissingRanks& found);
std::string Describe(const OwnPort& found);

// The `grows` line, and the `try` line that goes with it.
std::string Describe(const GrowthCause& cause, Resource resource);
std::string RemedyFor(const GrowthCause& cause, const MemoryUse& use);
// Always for an hour, so that the messages about one leak can be compared.
std::string FormatRate(double bytes_per_second);
// "rank 2", or "ranks 0-3,8".
std::string RanksNamed(const std::set<int>& ranks, size_t most_ranges);
std::string DescribeUnwatchedSaves(const std::string& why);
std::string DescribeUnsharedSave(const std::string& path, const std::string& host);
// `header` is that job's first event.
std::string DescribeOtherJob(const std::string& folder, const Json& header);
// Nothing unless /dev/shm is as small as a container's default.
std::optional<std::string> SmallShmWarning(Bytes size);

}  // namespace rankrun
