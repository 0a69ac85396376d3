#pragma once

#include <deque>
#include <string>
#include <vector>

#include "base/text.h"
#include "supervisor/policy/coordinator.h"
#include "supervisor/policy/node_policy.h"
#include "tests/support/samples.h"

namespace rankrun {

// Plays events to the NodePolicy of a single node and its Coordinator, on a fake clock, and gives
// the job's actions back as short words.
class JobDriver {
 public:
  explicit JobDriver(const Rules& rules, int ranks = 2)
      : job(rules, {}, {.ranks = ranks}), coordinator(rules, {}, now), ranks_(ranks) {
    Send(event::Joined{});
  }

  std::string Send(const Event& event) {
    std::vector<std::string> words;
    for (const Action& action : StepUntilQuiet(event)) {
      std::string word = std::visit(
          Overloaded{[](const action::Signal& signal) {
                       return fmt::format("{}>{}{}", signal.signal, signal.rank,
                                          signal.recipients == Recipients::kLeader ? "L" : "");
                     },
                     [](const action::Kill& kill) { return fmt::format("kill>{}", kill.rank); },
                     [](const action::StartAttempt&) { return std::string("start"); },
                     [](const action::CleanUp&) { return std::string("clean"); },
                     [](const action::Exit&) { return std::string("exit"); },
                     [](const auto&) { return std::string(); }},
          action);
      if (!word.empty()) words.push_back(std::move(word));
    }
    return Join(words, " ");
  }

  std::string Exits(int rank, ExitStatus status, FailureFacts facts = {}) {
    return Send(ExitOf(IdOf(rank), status, now, std::move(facts)));
  }

  std::string After(Duration time) {
    now += time;
    return Send(event::DeadlineReached{});
  }

  std::string CleansUp(const std::string& obstacle = "") {
    for (int rank = 0; rank < ranks_; ++rank) Send(event::TreeEmptied{rank});
    return Send(event::CleanupFinished{obstacle});
  }

  Instant now = Instant() + 1h;
  NodePolicy job;
  Coordinator coordinator;

 private:
  Actions StepUntilQuiet(const Event& event) {
    Actions all;
    for (std::deque<Event> events = {event}; !events.empty(); events.pop_front()) {
      for (const Action& action : job.Step(events.front(), now)) {
        all.push_back(action);
        if (const auto* post = std::get_if<action::Post>(&action))
          coordinator.NoteState("", post->state, now);
        if (std::holds_alternative<action::PrepareStore>(action))
          events.emplace_back(event::StoreReady{});
      }
      const Plan before = coordinator.plan();
      coordinator.Decide(now);
      if (coordinator.plan() != before) {
        events.emplace_back(event::PlanUpdated{coordinator.plan(), coordinator.statuses().at("")});
      }
    }
    return all;
  }

  int ranks_;
};

}  // namespace rankrun
