#pragma once

#include <optional>

#include "supervisor/keeper/keeper_pool.h"
#include "supervisor/nodes/rank_store.h"
#include "supervisor/nodes/survey.h"

namespace rankrun {

// Names the ranks that keep the others waiting in init_process_group. The store shows that some
// wait; each node then tells which of its ranks have no connection to the store.
class RollCall {
 public:
  RollCall(EventLoop& loop, const JobSpec& spec, const Job& job, const RankStore& store,
           const KeeperPool& keepers, Survey& survey, Console& console);

  void BeginAttempt();

 private:
  void Look();
  Json ListAbsent() const;
  void Report(const Survey::Answers& answers);

  const JobSpec& spec_;
  const Job& job_;
  const RankStore& store_;
  const KeeperPool& keepers_;
  Survey& survey_;
  Console& console_;
  Timer look_;
  std::optional<Instant> first_arrival_at_;
  Duration patience_{};
};

}  // namespace rankrun
