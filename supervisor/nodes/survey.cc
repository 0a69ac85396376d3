#include "supervisor/nodes/survey.h"

namespace rankrun {

void Survey::Offer(const std::string& topic, std::function<void(Reply)> answer) {
  topics_[topic] = std::move(answer);
}

void Survey::Ask(const std::string& topic, Duration patience, std::function<void(Answers)> then) {
  const int64_t number = ++questions_;
  Question& question = open_[number];
  question.then = std::move(then);
  question.overdue = std::make_unique<Timer>(loop_, [this, number] { Conclude(number); });
  question.overdue->SetAfter(patience);
  if (job_.seat().nodes > 1) {
    cluster_.Mail({},
                  Json::Object{{"round", job_.state().round}, {"ask", topic}, {"number", number}});
  }
  topics_.at(topic)(
      [this, number](Json answer) { OnAnswer(number, job_.seat().node_rank, std::move(answer)); });
}

void Survey::Tell(const std::string& message) {
  cluster_.Mail({}, Json::Object{{"round", job_.state().round}, {"say", message}});
}

void Survey::OnMail(const NodeId& from, const Json& body) {
  const int round = job_.state().round;
  if (round == 0 || Decoded<int>(body["round"]) != round) return;
  const int64_t number = Decoded<int64_t>(body["number"]);
  if (const auto message = body["say"].text()) return console_.Say(*message);
  if (body["ask"].is_null()) return OnAnswer(number, Decoded<int>(body["node"]), body["answer"]);
  const auto topic = topics_.find(body["ask"].text().value_or(""));
  if (topic == topics_.end()) return;
  topic->second([this, from, round, number](Json answer) {
    cluster_.Mail(from, Json::Object{{"round", round},
                                     {"number", number},
                                     {"node", job_.seat().node_rank},
                                     {"answer", std::move(answer)}});
  });
}

void Survey::OnAnswer(int64_t number, int node_rank, Json answer) {
  const auto question = open_.find(number);
  if (question == open_.end() || node_rank < 0 || node_rank >= job_.seat().nodes) return;
  question->second.answers[node_rank] = std::move(answer);
  if (std::ssize(question->second.answers) == job_.seat().nodes)
    question->second.overdue->SetAfter(0s);
}

void Survey::Conclude(int64_t number) {
  Question question = std::move(open_.extract(number).mapped());
  question.then(std::move(question.answers));
}

}  // namespace rankrun
