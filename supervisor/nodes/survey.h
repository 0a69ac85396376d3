#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/json_fields.h"
#include "supervisor/nodes/cluster.h"
#include "supervisor/policy/job.h"

namespace rankrun {

// Puts a question to every node of the running attempt, this one included, and answers theirs.
class Survey {
 public:
  using Reply = std::function<void(Json)>;
  // By node rank. A node that did not answer in time is missing.
  using Answers = std::map<int, Json>;

  Survey(EventLoop& loop, Cluster& cluster, const Job& job, Console& console)
      : loop_(loop), cluster_(cluster), job_(job), console_(console) {}

  void Offer(const std::string& topic, std::function<void(Reply)> answer);
  void Ask(const std::string& topic, Duration patience, std::function<void(Answers)> then);
  // Has every other node of the attempt say this.
  void Tell(const std::string& message);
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
  const Job& job_;
  Console& console_;
  std::map<std::string, std::function<void(Reply)>> topics_;
  std::map<int64_t, Question> open_;
  int64_t questions_ = 0;
};

// For answers that are lists.
template <typename T>
std::vector<T> Joined(const Survey::Answers& answers) {
  std::vector<T> all;
  for (const auto& [node_rank, answer] : answers) {
    for (const Json& item : answer.items()) Decode(item, all.emplace_back());
  }
  return all;
}

}  // namespace rankrun
