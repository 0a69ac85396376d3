#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "supervisor/inspect/vitals.h"
#include "supervisor/logs/rank_logs.h"
#include "supervisor/policy/job.h"
#include "supervisor/watch/sampler.h"
#include "supervisor/watch/vram_watch.h"

namespace rankrun {

// Follows this node's ranks from sample to sample, for all that shows or judges them.
class Monitor {
 public:
  struct Rank {
    RankSample latest;
    Instant output_at;
    Instant active_at;
    double cpu_share = 0;  // of one core, over the last second or so
    std::deque<Bytes> recent;
    Bytes prompted = 0;  // of its coming output, what rankrun itself asked for
    RankSample paced;    // as of `paced_at`
    Instant paced_at;
    Bytes written = 0;
    Bytes logged = 0;

    bool busy() const { return cpu_share > 0.05; }
  };

  Monitor(const JobSpec& spec, const Job& job, const RankLogs& logs, const VramWatch& vram)
      : spec_(spec), job_(job), logs_(logs), vram_(vram) {}

  void BeginAttempt();
  void Add(const std::map<int, RankSample>& samples);
  // A pause is no rank's doing.
  void ForgetStillness();
  // A rank writes its stack when asked, which is no sign of progress.
  void BeginStackDump() { ++dumps_; }
  void EndStackDump(const std::map<int, Bytes>& written);

  const std::vector<Rank>& ranks() const { return ranks_; }
  // Of this node alone.
  JobVitals Vitals() const;

 private:
  void NoteOutput(int number, const RankSample& sample, Instant now);
  RankVitals VitalsOf(int number) const;
  std::string State() const;

  const JobSpec& spec_;
  const Job& job_;
  const RankLogs& logs_;
  const VramWatch& vram_;
  Instant began_ = Clock::now();
  std::vector<Rank> ranks_;
  int dumps_ = 0;
};

}  // namespace rankrun
