#pragma once

#include <optional>

#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/nodes/cluster_query.h"
#include "supervisor/nodes/rank_store.h"
#include "supervisor/policy/attempt.h"

namespace rankrun {

// Names the ranks that keep the others waiting in init_process_group. The store shows that some
// wait; each node then tells which of its ranks have no connection to the store.
class MissingRanksCheck {
 public:
  MissingRanksCheck(EventLoop& loop, const JobSpec& spec, const RankStore& store,
                    const KeeperPool& keepers, ClusterQuery& query, Console& console);

  void BeginAttempt(const Attempt& attempt, const action::StartAttempt& start);

 private:
  void Look();
  Json ListAbsent() const;
  void Report(const ClusterQuery::Answers& answers);

  const JobSpec& spec_;
  const RankStore& store_;
  const KeeperPool& keepers_;
  ClusterQuery& query_;
  Console& console_;
  const Attempt* attempt_ = nullptr;
  action::StartAttempt start_{};
  Timer look_;
  std::optional<Instant> first_arrival_at_;
  Duration patience_{};
};

}  // namespace rankrun
