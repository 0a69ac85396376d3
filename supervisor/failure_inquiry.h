#pragma once

#include "supervisor/diagnosis.h"
#include "supervisor/ranks/local_ranks.h"

namespace rankrun {

// Passes the keepers' news on in order, and holds that of a failed rank until all is known of it.
class FailureInquiry {
 public:
  struct Parts {
    const JobSpec& spec;
    Observer& observer;
    Diagnosis& diagnosis;
    Surveyor& surveyor;
    LocalRanks& ranks;
    std::function<bool()> is_told_to_stop;
    std::function<void(Event)> on_event;
  };

  FailureInquiry(EventLoop& loop, Parts parts)
      : parts_(std::move(parts)), awaiter_(loop), background_(loop) {}

  void Add(Event event);

 private:
  event::RankExited& exited() { return std::get<event::RankExited>(events_.front()); }
  void PassOn();
  StderrLines StderrOfRank();
  // Each of these goes on to the next.
  void AskAgents();
  void AskDriver();
  void AskNodes();
  void ReadFiles();
  void Finish();

  Parts parts_;
  Awaiter awaiter_;
  Background background_;
  std::deque<Event> events_;
  int round_of_stuck_disk_ = 0;
};

}  // namespace rankrun
