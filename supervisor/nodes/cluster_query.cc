#include "supervisor/nodes/cluster_query.h"

namespace rankrun {

void ClusterQuery::Offer(const std::string& topic, std::function<void(Reply)> answer) {
  topics_[topic] = std::move(answer);
}

void ClusterQuery::Ask(const std::string& topic, Duration patience,
                       std::function<void(Answers)> then) {
  const int64_t number = ++questions_;
  Question& question = open_[number];
  question.then = std::move(then);
  question.overdue = std::make_unique<Timer>(loop_, [this, number] { Conclude(number); });
  question.overdue->SetAfter(patience);
  if (placement_.nodes > 1) {
    cluster_.Mail({}, Json::Object{{"round", round_}, {"ask", topic}, {"number", number}});
  }
  topics_.at(topic)(
      [this, number](Json answer) { OnAnswer(number, placement_.node_rank, std::move(answer)); });
}

void ClusterQuery::Hear(const std::string& topic, std::function<void(const Json&)> listener) {
  listeners_[topic] = std::move(listener);
}

void ClusterQuery::Tell(const std::string& topic, const Json& news) {
  if (placement_.nodes > 1)
    cluster_.Mail({}, Json::Object{{"round", round_}, {"tell", topic}, {"news", news}});
  listeners_.at(topic)(news);
}

void ClusterQuery::SayOnOtherNodes(const std::string& message) {
  cluster_.Mail({}, Json::Object{{"round", round_}, {"say", message}});
}

void ClusterQuery::OnMail(const NodeId& from, const Json& body) {
  const int round = round_;
  if (round == 0 || Decoded<int>(body["round"]) != round) return;
  const int64_t number = Decoded<int64_t>(body["number"]);
  if (const auto message = body["say"].text()) return console_.Say(*message);
  if (const auto listener = listeners_.find(body["tell"].text().value_or(""));
      listener != listeners_.end())
    return listener->second(body["news"]);
  if (body["ask"].is_null()) return OnAnswer(number, Decoded<int>(body["node"]), body["answer"]);
  const auto topic = topics_.find(body["ask"].text().value_or(""));
  if (topic == topics_.end()) return;
  topic->second([this, from, round, number](Json answer) {
    cluster_.Mail(from, Json::Object{{"round", round},
                                     {"number", number},
                                     {"node", placement_.node_rank},
                                     {"answer", std::move(answer)}});
  });
}

void ClusterQuery::OnAnswer(int64_t number, int node_rank, Json answer) {
  const auto question = open_.find(number);
  if (question == open_.end() || node_rank < 0 || node_rank >= placement_.nodes) return;
  question->second.answers[node_rank] = std::move(answer);
  if (std::ssize(question->second.answers) == placement_.nodes)
    question->second.overdue->SetAfter(0s);
}

void ClusterQuery::Conclude(int64_t number) {
  Question question = std::move(open_.extract(number).mapped());
  question.then(std::move(question.answers));
}

}  // namespace rankrun
