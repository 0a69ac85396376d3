#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/json_fields.h"
#include "supervisor/nodes/cluster.h"

namespace rankrun {

// Puts a question to every node of the running attempt, this one included, and answers theirs.
class ClusterQuery {
 public:
  using Reply = std::function<void(Json)>;
  // By node rank. A node that did not answer in time is missing.
  using Answers = std::map<int, Json>;

  ClusterQuery(EventLoop& loop, Cluster& cluster, Console& console)
      : loop_(loop), cluster_(cluster), console_(console) {}

  void BeginAttempt(int round, const Placement& placement) {
    round_ = round;
    placement_ = placement;
  }
  int CountSilent(const Answers& answers) const {
    return placement_.nodes - static_cast<int>(answers.size());
  }
  void Offer(const std::string& topic, std::function<void(Reply)> answer);
  void Ask(const std::string& topic, Duration patience, std::function<void(Answers)> then);
  void Hear(const std::string& topic, std::function<void(const Json&)> listener);
  // To every node of the attempt, this one included.
  void Tell(const std::string& topic, const Json& news);
  // Has every other node of the attempt say this.
  void SayOnOtherNodes(const std::string& message);
  void OnMail(const NodeId& from, const Json& body);

 private:
  struct Question {
    Answers answers;
    std::function<void(Answers)> then;
    std::unique_ptr<Timer> overdue;
  };

  void OnAnswer(int64_t number, int node_rank, Json answer);
  void Conclude(int64_t number);

  EventLoop& loop_;
  Cluster& cluster_;
  Console& console_;
  std::map<std::string, std::function<void(Reply)>> topics_;
  std::map<std::string, std::function<void(const Json&)>> listeners_;
  std::map<int64_t, Question> open_;
  int64_t questions_ = 0;
  int round_ = 0;
  Placement placement_;
};

// For answers that are lists.
template <typename T>
std::vector<T> Joined(const ClusterQuery::Answers& answers) {
  std::vector<T> all;
  for (const auto& [node_rank, answer] : answers) {
    for (const Json& item : answer.items()) Decode(item, all.emplace_back());
  }
  return all;
}

}  // namespace rankrun
