#include "supervisor/nodes/surveyor.h"

namespace rankrun {

void Surveyor::Mail(const std::optional<NodeId>& to, Json::Object body) {
  body.emplace_back("round", round_);
  if (placement_.nodes > 1) cluster_.Mail(to, std::move(body));
}

void Surveyor::Ask(const Survey& question, Duration patience, Then then, bool stays_here) {
  const int64_t number = ++surveys_;
  OpenSurvey& survey =
      open_[number] = {question, stays_here ? 1 : placement_.nodes, std::move(then)};
  survey.overdue = std::make_unique<Timer>(loop_, [this, number] { Conclude(number); });
  survey.overdue->SetAfter(patience);
  if (!stays_here) Mail({}, {{"question", Encode(question)}, {"number", number}});
  handlers_.answer(question, [this, number](const Survey& answer) {
    OnAnswer(number, placement_.node_rank, answer);
  });
}

void Surveyor::Broadcast(const Bulletin& bulletin) {
  Mail({}, {{"bulletin", Encode(bulletin)}});
  handlers_.bulletin(bulletin);
}

void Surveyor::OnMail(const NodeId& from, const Json& body) {
  if (round_ == 0 || Decoded<int>(body["round"]) != round_) return;
  const auto number = Decoded<int64_t>(body["number"]);
  if (const auto message = body["message"].text()) return console_.PrintMessage(*message);
  if (!body["bulletin"].is_null()) return handlers_.bulletin(Decoded<Bulletin>(body["bulletin"]));
  if (body["question"].is_null())
    return OnAnswer(number, Decoded<int>(body["node"]), Decoded<Survey>(body["answer"]));
  handlers_.answer(Decoded<Survey>(body["question"]), [this, from, number](const Survey& answer) {
    Mail(from, {{"answer", Encode(answer)}, {"number", number}, {"node", placement_.node_rank}});
  });
}

void Surveyor::OnAnswer(int64_t number, int node_rank, Survey answer) {
  const auto found = open_.find(number);
  if (found == open_.end() || node_rank < 0 || node_rank >= placement_.nodes) return;
  OpenSurvey& survey = found->second;
  survey.answers[node_rank] = std::move(answer);
  if (std::ssize(survey.answers) == survey.expected) survey.overdue->SetAfter(0s);
}

void Surveyor::Conclude(int64_t number) {
  OpenSurvey survey = std::move(open_.extract(number).mapped());
  Survey& whole = survey.whole;
  for (auto& [node_rank, answer] : survey.answers) {
    std::ranges::move(answer.waits, std::back_inserter(whole.waits));
    std::ranges::move(answer.paces, std::back_inserter(whole.paces));
    std::ranges::move(answer.groups, std::back_inserter(whole.groups));
    std::ranges::move(answer.figures, std::back_inserter(whole.figures));
    std::ranges::move(answer.profiles, std::back_inserter(whole.profiles));
  }
  whole.silent_nodes = placement_.nodes - static_cast<int>(survey.answers.size());
  survey.then(whole);
}

}  // namespace rankrun
