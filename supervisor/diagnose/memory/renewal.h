#pragma once

#include "supervisor/model/step.h"

namespace rankrun {

// Goes through one rank's loader workers, one at a time. Each renews itself if it has grown enough.
class RenewalRounds {
 public:
  // The rank is over its mark. `is_draining` means that old workers have yet to leave.
  void NoteDue(const std::vector<int64_t>& workers, bool is_draining, Bytes used, Bytes limit,
               Instant now);
  void NoteAnswer(int64_t worker, bool was_renewed, Bytes growth);
  std::optional<request::RenewWorker> NextQuestion(Instant now, Step& step);
  // What the workers have grown by, once the rank has stayed over its mark with none worth
  // renewing.
  std::optional<Bytes> FreesTooLittle() const { return futile_growth_; }

 private:
  std::deque<int64_t> waiting_;
  std::optional<int64_t> asked_;
  Bytes least_growth_ = 0;
  Bytes room_ = 0;
  Instant asked_at_;
  Instant due_at_;
  Instant next_round_at_;
  Instant futile_since_;
  int unanswered_ = 0;  // in this round, like the next
  Bytes growth_ = 0;
  std::optional<Bytes> futile_growth_;
};

// Has loader workers renewed at --renew-loaders-at, and tells what comes of it.
class RenewalWatch {
 public:
  // Returns what is worth a notice.
  std::optional<RenewalDue> Next(const NodeSnapshot& node, Instant now, Step& step);

  // In all attempts.
  int RenewalsOf(int rank) const { return renewals_.contains(rank) ? renewals_.at(rank) : 0; }
  bool has_renewed() const { return !renewals_.empty(); }
  // Whether some loader cannot be renewed, or some rank stays over its mark all the same.
  bool FallsShort() const;

 private:
  std::optional<RenewalDue> OnDue(RenewalDue due, const NodeSnapshot& node, Instant now);
  void OnAnswer(const RenewalAnswer& answer, const NodeSnapshot& node, Step& step);

  std::map<int, RenewalRounds> rounds_;  // by row
  std::set<int> futile_rows_;
  std::map<int, int> renewals_;
  std::set<std::pair<std::string, std::string>> left_alone_;
};

const RankId& RankAbove(const RenewalAnswer& answer, const NodeSnapshot& node);

}  // namespace rankrun
