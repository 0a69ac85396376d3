#pragma once

#include "base/text.h"
#include "supervisor/diagnose/diagnosers.h"
#include "supervisor/diagnose/progress/survey.h"
#include "supervisor/report/closing_block.h"
#include "tests/support/samples.h"

namespace rankrun {

// Plays a node to its diagnosers on a fake clock, and answers their requests at once from the
// snapshot, which a test changes between samples. Rank N's Python has the number N + 1.
class NodeDriver {
 public:
  struct Found {
    Duration at;
    std::string
        text;  // "kill: ", "recycle: ", "end: " or "forbid: ", if it acts, and then its block
  };

  explicit NodeDriver(JobSpec job, int ranks = 2) : spec(std::move(job)) {
    node.slots = ranks;
    node.attempt = {.round = 1,
                    .placement = PlacementAlone(ranks),
                    .host = "node",
                    .store_host = "node",
                    .store_port = 29500,
                    .started_at = now,
                    .is_steady = true,
                    .is_undisturbed = true,
                    .is_over = false};
    for (int rank = 0; rank < ranks; ++rank) {
      node.rows.push_back({.id = IdOf(rank),
                           .python = rank + 1,
                           .is_running = true,
                           .activity = ActivityTracker(now)});
      node.pythons[rank + 1] = {.number = rank + 1, .pid = IdOf(rank).pid, .slot = rank};
      python(rank).stack = {
          IdOf(rank).pid, {{"/job/train.py", 10 + rank, "train", "step()"}}, StackProblem::kNone};
    }
    Take(news::AttemptBegan{});
  }

  PythonProcess& python(int rank) { return node.pythons.at(rank + 1); }

  // A sample each half second, after `change`, until the time is up or the attempt is to end.
  void Run(Duration time, const std::function<void(Duration age)>& change = {}) {
    for (const Instant end = now + time; now < end && node.attempt.is_undisturbed;) {
      const Instant sample_at = now + 500ms;
      while (next_at_ < sample_at) {
        now = next_at_;
        Take(news::Tick{});
      }
      now = sample_at;
      if (change) change(now - kStart);
      for (Rank& rank : node.rows) {
        rank.sample.memory.at = now;
        rank.activity.Add(rank.sample);
      }
      Take(news::RanksSampled{});
    }
  }

  void Take(News news) {
    node.news = std::move(news);
    const Step step = diagnosers.Next(node, now);
    next_at_ = step.next_at;
    for (const Finding& finding : step.findings) Note(finding);
    for (const Request& request : step.requests) Fulfil(requests.emplace_back(request));
  }

  // "12 s: the first line", for each finding.
  std::vector<std::string> Headlines() const {
    std::vector<std::string> lines;
    for (const auto& [at, text] : found)
      lines.push_back(fmt::format("{} s: {}", at / 1s, Split(text, '\n')[0]));
    return lines;
  }

  template <typename T>
  std::vector<T> RequestsOf() const {
    std::vector<T> some;
    for (const Request& request : requests) {
      if (request.Get<T>() != nullptr) some.push_back(*request.Get<T>());
    }
    return some;
  }

  JobSpec spec;
  Instant now = kStart;
  NodeSnapshot node;
  Diagnosers diagnosers{spec};
  std::vector<Found> found;
  std::vector<Request> requests;
  std::vector<LoaderRenewed> renewals;
  event::SavesChanged saves;
  std::optional<Duration> helpers_worked_at;

 private:
  // By way of the wire, as other nodes would get it.
  void NoteCause(const std::string& action, const Cause& cause) {
    Account account = AccountOf(Decoded<Cause>(Encode(cause)));
    account.after.reset();
    found.push_back({now - kStart, ClosingBlock(action + Headline(account), account, {})});
  }

  void Note(const Finding& finding) {
    finding.Visit(Overloaded{
        [&](const event::Trouble& trouble) {
          NoteCause(std::array{"kill: ", "recycle: ", "end: ", "forbid: "}.at(
                        static_cast<int>(trouble.remedy)),
                    trouble.cause);
          node.attempt.is_steady = node.attempt.is_undisturbed = false;
        },
        [&](const Notice& notice) { NoteCause("", notice.cause); },
        [&](const StoppedInStandstill& stop) { NoteCause("stopped: ", stop.cause); },
        [&](const StandstillEnded& end) {
          found.push_back({now - kStart, "went on after " + FormatDuration(end.lasted)});
        },
        [&](const event::HelpersAtWork& /*helpers*/) { helpers_worked_at = now - kStart; },
        [&](const event::SavesChanged& changed) { saves = changed; },
        [&](const LoaderRenewed& renewal) { renewals.push_back(renewal); },
        [](const JobSaved& /*save*/) {},
        [&](const auto& one) {
          found.push_back({now - kStart, Describe(one)});
        }});
  }

  void Fulfil(Request request) {  // NOLINT(performance-unnecessary-value-param): the list grows
    request.Visit(Overloaded{
        [&](const Inspection& what) { Take(what); }, [&](const Writers& writers) { Take(writers); },
        [&](const Bulletin& bulletin) { bulletin.Visit([&](const auto& one) { Take(one); }); },
        [&](const request::AskNodes& ask) { Take(AnswerTo(ask.question, node, now)); },
        [](const auto& /*for_the_test*/) {}});
  }

  Instant next_at_ = Instant::max();
};

}  // namespace rankrun
