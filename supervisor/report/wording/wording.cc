#include "supervisor/report/wording/wording.h"

#include "base/result.h"
#include "base/text.h"
#include "signals/names.h"

namespace rankrun {

Account AccountOf(const Cause& cause) {
  Account account{cause.kind, cause.exit_code, cause.rank,
                  cause.rank ? cause.rank->host : cause.host, cause.after};
  account.traceback = cause.traceback;
  account.failure_class = ClassOf(cause);
  for (const Fact& fact : cause.facts) {
    fact.Visit(Overloaded{[&](const Detail& line) { account.details.push_back(line); },
                          [&](const auto& one) { Word(one, account); }});
  }
  return account;
}

std::string_view NameOf(CauseKind kind) {
  switch (kind) {
    case CauseKind::kExit:
      return "exit";
    case CauseKind::kSignal:
      return "signal";
    case CauseKind::kOom:
      return "oom";
    case CauseKind::kRssBudget:
      return "rss_budget";
    case CauseKind::kVramBudget:
      return "vram_budget";
    case CauseKind::kNodeMemory:
      return "node_memory";
    case CauseKind::kInterrupted:
      return "interrupted";
    case CauseKind::kNodeLost:
      return "node_lost";
    case CauseKind::kHang:
      return "hang";
    case CauseKind::kStraggler:
      return "straggler";
    case CauseKind::kNotResumed:
      return "not_resumed";
  }
  return {};
}

std::string_view NameOf(FailureClass failure_class) {
  constexpr std::string_view kNames[] = {"unknown", "code",    "data",  "resources",
                                         "node",    "network", "victim"};
  return kNames[static_cast<size_t>(failure_class)];
}

std::string ErrorLineOf(const Account& account) {
  const bool has_traceback = !account.traceback.empty() && account.kind != CauseKind::kHang;
  return !account.error.empty() || !has_traceback ? account.error : ErrorLineOf(account.traceback);
}

std::string RanksNamed(const std::set<int>& ranks, size_t most_ranges) {
  return fmt::format("rank{} {}", ranks.size() > 1 ? "s" : "", FormatRanges(ranks, most_ranges));
}

void Word(const Interrupted& fact, Account& account) {
  account.what = fmt::format("{}was stopped by {}{}{}",
                             fact.goes_on_elsewhere ? "goes on without this node, which " : "",
                             fact.is_ordered ? "rankrun stop" : SignalName(fact.signal),
                             fact.host.empty() ? "" : " on ", Printable(fact.host));
}

void Word(const NodeLost& fact, Account& account) {
  using enum NodeLost::Role;
  const std::string host = Printable(account.host);
  account.what =
      fact.role == kPeer ? fmt::format("lost node {} ({})", fact.node_rank, host)
      : fact.role == kThisNode
          ? fmt::format("lost this node ({}), which was cut off from the rendezvous", host)
          : fmt::format("lost the node that hosted its rendezvous ({})", host);
  account.Add("why", fact.role == kRendezvousHost ? "its launcher has gone" : fact.why);
  for (const Cause& failure : fact.beside)
    account.Add("also", fmt::format("rank {} {}", failure.rank.value_or(RankId()).rank,
                                    AccountOf(failure).what));
}

}  // namespace rankrun
