#pragma once

#include <optional>
#include <string>

#include "supervisor/diagnose/saves/tally.h"
#include "supervisor/policy/next_step.h"
#include "supervisor/policy/roster.h"

namespace rankrun {

// Makes the decisions that are the whole job's: who takes part, when attempts start and stop, and
// the verdict. One launcher runs it; on a single node, that one. Pure: no clock, no I/O.
class Coordinator {
 public:
  // A plan and statuses are those of the coordinator before it.
  Coordinator(Rules rules, const Quorum& quorum, Instant now, std::optional<Plan> plan = {},
              const NodeStatuses& statuses = {});

  // These only take note. Decide acts on them, and on the time.
  void NoteState(const NodeId& id, NodeState state, Instant now);
  void Lose(const NodeId& id, std::string why, Instant last_known_at, Instant harmless_at);
  void Decide(Instant now);

  // When to call Decide if nothing is heard.
  std::optional<Instant> deadline() const { return deadline_; }
  const Plan& plan() const { return plan_; }
  NodeStatuses statuses() const { return roster_.statuses(); }
  // Who could host the rendezvous, best first, if its host is leaving a job that goes on.
  std::vector<NodeId> Successors() const;

 private:
  using Phase = Plan::Phase;

  void CatchUpWithNodes();
  void NoteLeavers(Instant now);
  void NoteLosses(Instant now);
  void NoteReports(Instant now);
  void NoteSaves(Instant now);
  void NoteNewcomers();
  void NoteOrders(Instant now);
  void Steer(Instant now);
  std::optional<AttemptSummary> SummaryIfDone() const;
  void ExcuseObstructed();
  void Conclude(const NextStep& next_step, Instant now);
  void Gather(Instant now);
  void AnnounceWhoIsMissing(Instant give_up_or_start_at, Instant now);
  void GiveUpGathering();
  void Finish(Verdict verdict);

  bool in_round() const { return plan_.phase > Phase::kGathering && plan_.phase < Phase::kOver; }
  bool IsDone(const Roster::Entry& entry) const;
  bool HasFinishedItsPart(const Roster::Entry& entry) const;
  bool HostIsLeaving() const;
  bool IsBlocked(Instant now);
  // Whether `when` has come. If not, Decide is due then.
  bool Reached(Instant when, Instant now);

  Rules rules_;
  Quorum quorum_;
  Plan plan_;
  Roster roster_;
  SaveTally saves_;
  std::optional<Instant> deadline_;
  Instant start_not_before_;
  Instant gathering_since_;
  Instant heirs_expected_until_;
  Instant more_stops_expected_until_;
  std::optional<Instant> last_call_ends_at_;
  std::optional<Instant> started_at_;
  std::optional<Instant> first_failure_at_;
  std::optional<Instant> culprit_known_at_;
  Instant told_missing_at_;
  std::string told_missing_;
};

}  // namespace rankrun
