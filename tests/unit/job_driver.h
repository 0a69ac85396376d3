#pragma once

#include <string>
#include <vector>

#include "base/text.h"
#include "supervisor/policy/job.h"

namespace rankrun {

// Plays events to a Job on a fake clock, and gives its actions back as short words.
class JobDriver {
 public:
  explicit JobDriver(const Rules& rules, int ranks = 2) : job(rules, ranks), ranks_(ranks) {
    job.Start(now);
  }

  std::string Send(const Event& event) {
    std::vector<std::string> words;
    for (const Action& action : job.Step(event, now)) {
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

  std::string Exits(int rank, ExitStatus status, const Evidence& evidence = {}) {
    return Send(event::RankExited{rank, status, now, evidence});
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
  Job job;

 private:
  int ranks_;
};

}  // namespace rankrun
