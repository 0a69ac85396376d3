#pragma once

#include <memory>
#include <set>

#include "host/ipc/journal.h"
#include "supervisor/observe/memory/rank_meter.h"

namespace rankrun {

// Keeps the meters' lists of processes up to date. A walk lists every thread's children; between
// walks, new pids are looked at one by one. Walks are rare while none of the job's processes starts
// or changes.
class ProcessFinder {
 public:
  static constexpr Duration kFirstWalkInterval = 10ms;

  // What processes without the journal library hold is claimed in `journal`, which may be null.
  ProcessFinder(std::shared_ptr<Journal> journal, bool has_journal_library);

  void BeginAttempt();
  // Returns when the next walk is due.
  Instant Update(RankMeters& meters);

 private:
  bool AdoptNewProcesses(RankMeters& meters);
  // Returns whether there are processes without the journal library.
  bool Claim(int rank, const RankMeter& meter);

  std::shared_ptr<Journal> journal_;
  bool has_journal_library_;
  std::set<JournalNote> noted_gaps_;
  Duration walk_interval_{};
  Duration walk_cost_{};
  Instant walk_at_;
  Instant walked_at_;
  std::string programs_;  // as of then
  bool may_find_more_ = true;
  Fd last_pid_file_;
  pid_t last_pid_ = 0;
  bool saw_new_pids_ = false;
};

}  // namespace rankrun
