#pragma once

#include "base/background.h"
#include "base/console.h"
#include "supervisor/history/recorder.h"
#include "supervisor/logs/rank_logs.h"
#include "supervisor/notifier.h"
#include "supervisor/policy/node_policy.h"
#include "supervisor/report/outcome.h"
#include "supervisor/report/repeats.h"

namespace rankrun {

// Keeps what has happened in a run, and tells it: on the console at each failure, in the report,
// and in the history under --log-dir.
class RunReporter {
 public:
  RunReporter(EventLoop& loop, const JobSpec& spec, const NodePolicy& policy, const RankLogs& logs,
              Console& console, Notifier& notifier,
              std::function<std::optional<SaveNews>()> save_news);

  Recorder& recorder() { return recorder_; }
  // Those that the job has used or, until the driver shows any, may use.
  const std::string& gpus() const { return gpus_; }
  bool is_in_attempt() const { return is_in_attempt_; }
  int64_t steps_of_ended_attempts() const { return outcome_.pace.steps; }

  void AttemptStarted(int number);
  // Records the moment, once an attempt.
  void StepsHaveBegun();
  void NoteGpus(const std::set<int>& used);
  // Once an attempt, when its ranks are first told to end.
  void AttemptStopping();
  void AttemptEnded(Cleanup cleanup, std::vector<RankPace> paces, const Pace& pace,
                    std::optional<Instant> steps_began_at);
  void NoteRenewal(const LoaderRenewed& renewal);
  void NoteSave();
  void PrintNotice(const Cause& cause);
  // Prints and saves the stacks, and returns what was printed.
  std::string ShowHungStacks(const std::vector<RankStack>& stacks, Cause& cause);
  // The same, and the ending will tell of it.
  void NoteStop(StoppedInStandstill stop);
  void NoteEnd(const StandstillEnded& standstill);
  void Announce(const Restart& restart);
  void Rejoining(const Cause& cause);
  // Returns the writing of the reports, for any thread. That gives what went wrong.
  std::function<std::vector<std::string>()> JobEnded();

 private:
  // With no `action`, no attempt follows.
  void RecordCause(const std::optional<Cause>& cause, bool recycled, bool reformed,
                   const std::string& action);
  void Notify(Notification news);
  void WarnOfOtherJobSavingHere();
  void WarnIfSaveIsElsewhere();
  bool IsOfThisNode(const Account& cause) const;
  std::string Explanation(Account cause);
  Account WithSaves(Account cause) const;
  std::string Ending();
  std::function<std::vector<std::string>()> ReportWriter() const;
  void PrintEvent(const char* name);
  void Record(const char* name, Json::Object fields);

  const JobSpec& spec_;
  const NodePolicy& policy_;
  const RankLogs& logs_;
  Console& console_;
  Notifier& notifier_;
  std::string past_run_;  // its folder in the history
  Recorder recorder_;
  Background background_;
  std::function<std::optional<SaveNews>()> save_news_;
  int attempt_number_ = 0;
  double attempt_started_ = 0;
  bool is_in_attempt_ = false;
  bool has_steps_ = false;
  bool stopping_ = false;
  bool timed_out_ = false;
  bool awaits_cause_ = false;
  Cleanup untold_cleanup_;
  Repeats repeats_;
  TimeLedger times_;
  std::string gpus_;
  TimeLedger::Attempt attempt_times_;
  std::optional<Instant> waits_since_;
  std::optional<Detail> grows_;  // of the latest notice that had one, or the first renewal
  std::optional<Cause> stall_at_stop_;
  bool has_pruned_ = false;
  bool has_saved_ = false;
  bool has_named_other_job_ = false;
  std::string missed_save_;
  Outcome outcome_;
};

}  // namespace rankrun
