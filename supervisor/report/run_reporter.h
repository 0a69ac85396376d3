#pragma once

#include <functional>

#include "base/console.h"
#include "supervisor/job_spec.h"
#include "supervisor/logs/rank_logs.h"
#include "supervisor/policy/node_policy.h"
#include "supervisor/policy/stacks.h"
#include "supervisor/report/outcome.h"
#include "supervisor/report/recorder.h"
#include "supervisor/report/repeats.h"
#include "supervisor/report/save_diagnosis.h"

namespace rankrun {

// Keeps what has happened in a run, and tells it: on the console at each failure, in the report,
// and in the history under --log-dir.
class RunReporter {
 public:
  RunReporter(const JobSpec& spec, const NodePolicy& policy, const RankLogs& logs, Console& console,
              Recorder& recorder, std::function<std::optional<SaveNews>()> save_news);

  void AttemptStarted(int number);
  // Records the moment, once an attempt.
  void StepsHaveBegun();
  // Once an attempt, when its ranks are first told to end.
  void AttemptStopping();
  void AttemptEnded(Cleanup cleanup, std::vector<RankPace> paces);
  void LoaderRenewed(int rank, Bytes freed);
  void JobHasSaved();
  void PrintNotice(const action::PrintNotice& news);
  // Prints and saves the stacks, and returns what was printed.
  std::string ShowHungStacks(const std::vector<RankStack>& stacks, Cause& cause);
  // The same, and the ending will tell of `stall`.
  void StoppedInStall(const std::vector<RankStack>& stacks, Cause stall);
  void StallEnded(Duration lasted);
  void Announce(const Restart& restart);
  void Rejoining(Cause cause);
  // Returns the writing of the reports, for any thread. That gives what went wrong.
  std::function<std::vector<std::string>()> JobEnded();

 private:
  void RecordCause(std::optional<Cause> cause, bool recycled, bool reformed);
  bool IsOfThisNode(const Cause& cause) const;
  std::string Explanation(Cause cause);
  Cause WithSaves(Cause cause) const;
  std::string Ending();
  std::function<std::vector<std::string>()> ReportWriter() const;
  void PrintEvent(const char* name);
  void Record(const char* name, Json::Object fields);

  const JobSpec& spec_;
  const NodePolicy& policy_;
  const RankLogs& logs_;
  Console& console_;
  Recorder& recorder_;
  std::function<std::optional<SaveNews>()> save_news_;
  int attempt_number_ = 0;
  double attempt_started_ = 0;
  bool has_steps_ = false;
  bool stopping_ = false;
  bool timed_out_ = false;
  bool awaits_cause_ = false;
  Cleanup untold_cleanup_;
  Repeats repeats_;
  std::optional<Detail> grows_;  // of the latest notice that had one
  std::optional<Cause> stall_at_stop_;
  bool has_pruned_ = false;
  Outcome outcome_;
};

}  // namespace rankrun
