#pragma once

#include "supervisor/diagnose/diagnosers.h"
#include "supervisor/nodes/rank_store.h"
#include "supervisor/nodes/surveyor.h"
#include "supervisor/observe/observer.h"
#include "supervisor/observe/save_gate.h"
#include "supervisor/run_reporter.h"

namespace rankrun {

// The one driver of the diagnosers: it shows them the snapshot whenever there is news, passes their
// findings on, and gets what they request.
class Diagnosis {
 public:
  struct Parts {
    const JobSpec& spec;
    Observer& observer;
    Surveyor& surveyor;
    RankStore& store;
    RunReporter& reporter;
    Console& console;
    std::function<void(Event)> on_event;
  };

  Diagnosis(EventLoop& loop, Parts parts);

  // `run_folder` is empty if the job gets no journal library.
  void ListenForSaves(const std::string& run_folder);
  void Take(News news);
  void Answer(const Survey& question, const Surveyor::Then& reply);

  std::optional<SaveNews> Saves() const;
  std::vector<Json> Figures();
  const MemoryDiagnoser& memory() const { return diagnosers_.memory; }
  const ProgressDiagnoser& progress() const { return diagnosers_.progress; }

 private:
  GateAnswer AnswerGate(const FileEvent& change, Duration waited);
  void NoteFileEvent(const FileEvent& event);
  void WakeBy(Instant when);
  void PassOn(const Finding& finding);
  void Fulfil(const Request& request);
  event::Trouble WithStacksShown(event::Trouble trouble);

  Parts parts_;
  Diagnosers diagnosers_;
  SaveGate gate_;
  Background background_;
  bool watches_saves_ = false;
  std::deque<Step> steps_;
  Instant wake_at_ = Instant::max();
  Timer wake_;
};

}  // namespace rankrun
