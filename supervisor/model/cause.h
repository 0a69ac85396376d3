#pragma once

#include "supervisor/model/failure.h"
#include "supervisor/model/log_facts.h"
#include "supervisor/model/progress.h"
#include "supervisor/model/saves.h"

namespace rankrun {

enum class CauseKind {
  kExit,
  kSignal,
  kOom,
  kRssBudget,
  kVramBudget,
  kNodeMemory,
  kInterrupted,
  kNodeLost,
  kHang,
  kStraggler,
  kNotResumed
};

// Whether rankrun or the kernel ends a rank for its memory.
bool IsMemoryKill(CauseKind kind);

// One labelled line of a block. As a fact, it is the policy's note on its own decision.
struct Detail {
  std::string label;
  std::string text;
};
RANKRUN_FIELDS(Detail, label, text)

struct Interrupted {
  int signal = 0;
  std::string host;  // if the job has several
  bool goes_on_elsewhere = false;
  bool is_ordered = false;  // by `rankrun stop`
};
RANKRUN_FIELDS(Interrupted, signal, host, goes_on_elsewhere, is_ordered)

struct Cause;

struct NodeLost {
  enum class Role { kPeer, kThisNode, kRendezvousHost };

  Role role = Role::kPeer;
  int node_rank = 0;
  std::string why;            // in the rendezvous' words
  std::vector<Cause> beside;  // a failure of this node's own, if it has had one
};
RANKRUN_FIELDS(NodeLost, role, node_rank, why, beside)

// Each has a Word in report/wording/.
using Fact = OneOf<Detail, Interrupted, NodeLost,
                   // Of a failure.
                   Ending, BareSignal, NotStarted, DeadKeeper, CrashedLoader, DeadLoader,
                   Recognised, LastWords, Fellows, FailedWrite, ShmUse, ExistingFile, SharedFile,
                   ExpiredTimer, EarlyExit, UnreadTraceback, GroupProblem, UnreachablePeer,
                   SlowPreflight, FailedPreflight, CudaOom, Xid, RanksGpu, GpuLayout,
                   // Of a log.
                   LogQuote, LogStop, LogTimeouts, LogGap,
                   // Of memory and saves.
                   BudgetCrossed, OutgrowsSaves, LeakFound, Shortage, OomKill, RenewalDue,
                   HiddenProcess, StateDeleted, Overwrite, AwaitedSave, FreshSave, SharedWrite,
                   // Of progress.
                   HangTimeout, PauseAndTimeout, Standstill, RankStack, Straggler, StuckExit>;

// Why an attempt ended, or what is wrong with one that goes on.
struct Cause {
  CauseKind kind = CauseKind::kExit;
  int exit_code = 1;  // the launcher's, if the job ends on this
  std::optional<RankId> rank;
  std::string host;  // if it is about no rank
  std::optional<Duration> after;
  std::vector<Fact> facts;  // in the order in which they are told
  std::string traceback;
  bool retry_is_futile = false;
  bool blames_peer = false;  // so it is probably a victim

  template <typename T>
  const T* Find() const {
    for (const Fact& fact : facts) {
      if (const T* found = fact.Get<T>()) return found;
    }
    return nullptr;
  }
  // Puts `fact` in the place of the one of its type, or else last.
  template <typename T>
  void Set(T fact) {
    const auto same = std::ranges::find(facts, Fact(T()).index(), &Fact::index);
    (same != facts.end() ? *same : facts.emplace_back()) = std::move(fact);
  }
  bool operator==(const Cause& other) const;
};
RANKRUN_FIELDS(Cause, kind, exit_code, rank, host, after, facts, traceback, retry_is_futile,
               blames_peer)

// So that they are compiled once.
Json Encode(const Cause& cause);
void Decode(const Json& json, Cause& cause);

// Where its fault lies, as far as its facts show.
FailureClass ClassOf(const Cause& cause);

// For how long the job stood still before it ended of this.
Duration TimeHungIn(const Cause& cause);

Cause InterruptedBy(const Interrupted& stop, std::optional<Duration> after);

template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

}  // namespace rankrun
