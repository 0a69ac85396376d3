#pragma once

#include "supervisor/model/snapshot.h"
#include "supervisor/nodes/cluster.h"

namespace rankrun {

// Carries surveys and bulletins to every node of the running attempt, this one included.
class Surveyor {
 public:
  using Then = std::function<void(const Survey&)>;
  struct Handlers {
    std::function<void(const Survey& question, const Then& reply)> answer;
    std::function<void(const Bulletin&)> bulletin;
  };

  Surveyor(EventLoop& loop, Cluster& cluster, Console& console, Handlers handlers)
      : loop_(loop), cluster_(cluster), console_(console), handlers_(std::move(handlers)) {}

  void BeginAttempt(int round, const Placement& placement) {
    round_ = round;
    placement_ = placement;
  }
  // Nodes that have not answered in time count as silent, as do all others if it `stays_here`.
  void Ask(const Survey& question, Duration patience, Then then, bool stays_here = false);
  void Broadcast(const Bulletin& bulletin);
  void PrintOnOtherNodes(const std::string& message) { Mail({}, {{"message", message}}); }
  void OnMail(const NodeId& from, const Json& body);

 private:
  struct OpenSurvey {
    Survey whole;
    int expected = 0;
    Then then;
    std::map<int, Survey> answers;  // by node rank
    std::unique_ptr<Timer> overdue;
  };

  void Mail(const std::optional<NodeId>& to, Json::Object body);
  void OnAnswer(int64_t number, int node_rank, Survey answer);
  void Conclude(int64_t number);

  EventLoop& loop_;
  Cluster& cluster_;
  Console& console_;
  Handlers handlers_;
  std::map<int64_t, OpenSurvey> open_;
  int64_t surveys_ = 0;
  int round_ = 0;
  Placement placement_;
};

}  // namespace rankrun
