#include "supervisor/diagnose/log/log_failures.h"

#include <csignal>

#include <csignal>

#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/fellows.h"
#include "supervisor/diagnose/failure/recognise.h"

namespace rankrun {

namespace {

using Teller = LoggedExit::Teller;

// Gives a speaker its rank, by the lines and records that have both numbers.
class RankFinder {
 public:
  explicit RankFinder(const LogRun& run) {
    for (const Speaker& speaker : run.speakers) Note(speaker);
    for (const LoggedExit& exit : run.exits) Note(exit.of);
    // A launcher under srun would have told of its rank's failure before srun did.
    are_tasks_ranks_ &=
        !run.exits.empty() && std::ranges::all_of(run.exits, [](const LoggedExit& exit) {
          return exit.teller == Teller::kOuter;
        });
  }

  LogFailure FailureOf(const Speaker& by, const LogQuote& quote) const {
    LogFailure failure{.quotes = {quote}, .task = by.task};
    int rank = by.rank;
    if (const auto seen = ranks_.find({by.task, by.local_rank}); rank < 0 && seen != ranks_.end()) {
      // Under srun alone, a task is a rank.
      const bool is_one =
          seen->second.size() == 1 && (by.local_rank >= 0 || seen->second.contains(by.task));
      rank = is_one ? *seen->second.begin() : -1;
    } else if (rank < 0 && by.local_rank >= 0 && !has_many_nodes_) {
      rank = by.local_rank;
      failure.has_only_local_rank = !has_first_node_;
    } else if (rank < 0 && are_tasks_ranks_ && by.task <= kLargestRank) {
      rank = by.task;
    }
    failure.facts.id = {.rank = rank, .local_rank = by.local_rank};
    failure.facts.is_from_log = true;
    return failure;
  }

 private:
  void Note(const Speaker& speaker) {
    if (speaker.rank < 0) return;
    are_tasks_ranks_ &= speaker.task == speaker.rank;
    ranks_[{speaker.task, speaker.local_rank}].insert(speaker.rank);
    if (speaker.local_rank >= 0)
      (speaker.rank == speaker.local_rank ? has_first_node_ : has_many_nodes_) = true;
  }

  std::map<std::pair<int, int>, std::set<int>> ranks_;
  bool are_tasks_ranks_ = true;
  bool has_first_node_ = false;
  bool has_many_nodes_ = false;
};

LogFailure FailureBy(const LoggedError& error, const RankFinder& ranks) {
  LogFailure failure =
      ranks.FailureOf(error.is_of_launcher ? Speaker() : error.by, error.place.quote);
  (error.is_native ? failure.facts.last_words : failure.facts.traceback) = error.text;
  failure.is_of_launcher = error.is_of_launcher;
  failure.is_interleaved = error.is_interleaved;
  failure.may_be_caught = error.weight != LoggedError::Weight::kFatal && !error.is_of_launcher;
  return failure;
}

void AddExit(const LoggedExit& exit, LogFailure& failure) {
  FailureFacts& facts = failure.facts;
  if (facts.id.pid != 0 || facts.status) return;
  if (exit.teller != Teller::kOuter || exit.status.signal != 0) facts.id.host = exit.host;
  facts.id.pid = exit.pid;
  if (exit.of.local_rank >= 0) facts.id.local_rank = exit.of.local_rank;
  if (exit.was_stopped) return;
  facts.status = exit.status;
  facts.shell_code = exit.status.shell_code();
  facts.crashed_after_exception = facts.has_exception() && exit.status.signal != 0;
  if (exit.place.quote.line != failure.quotes[0].line) failure.quotes.push_back(exit.place.quote);
}

void AddWords(const LoggedLine& line, LogFailure& failure) {
  std::string& words = failure.facts.last_words;
  words += (words.empty() ? "" : "\n") + line.place.quote.text;
  failure.quotes.insert(failure.quotes.begin() + 1, line.place.quote);
}

// Without tags, an error is that of a rank which exited as it would have, if no other can be.
// Returns whether the exit may be that of one of these errors.
bool Attribute(const LoggedExit& exit, const LogFailure& of_exit,
               std::vector<LogFailure>& failures) {
  std::vector<LogFailure*> fitting;
  for (LogFailure& one : failures) {
    const bool fits = exit.status.signal == 0
                          ? one.facts.has_exception()
                          : !one.facts.has_exception() || Recognise(one.facts).is_gpu_fault();
    if (one.facts.id.rank < 0 && !one.facts.status && !one.is_of_launcher && fits &&
        (one.task == exit.of.task || exit.of.task < 0))
      fitting.push_back(&one);
    if (fitting.size() == 64) break;
  }
  if (fitting.empty()) return false;
  const std::string error = ErrorWithoutNumbers(fitting[0]->facts);
  if (std::ranges::all_of(fitting, [&](const LogFailure* one) {
        return ErrorWithoutNumbers(one->facts) == error;
      })) {
    fitting[0]->facts.id = of_exit.facts.id;
    fitting[0]->has_only_local_rank = of_exit.has_only_local_rank;
    AddExit(exit, *fitting[0]);
  }
  return true;
}

// For an exit that no error explains: one that the script may have caught, or else loose lines.
LogFailure FailureBy(const LoggedExit& exit, const LogRun& run, const RankFinder& ranks) {
  LogFailure failure = ranks.FailureOf(exit.of, exit.place.quote);
  const int rank = failure.facts.id.rank;
  const auto may_be_its = [&](const Speaker& by, const LogPlace& place) {
    const int its = ranks.FailureOf(by, {}).facts.id.rank;
    return (its < 0 || rank < 0 || its == rank) && (by.task == exit.of.task || exit.of.task < 0) &&
           (place.quote.file != exit.place.quote.file || place.quote.line < exit.place.quote.line ||
            exit.teller == Teller::kTorchrun);
  };
  for (const LoggedError& error : run.errors) {
    if (exit.status.signal != 0 || error.is_of_launcher ||
        error.weight != LoggedError::Weight::kMaybeCaught || !may_be_its(error.by, error.place))
      continue;
    failure.facts.traceback = error.text;
    failure.quotes = {error.place.quote};
  }
  for (const LoggedLine& line : run.suspects) {
    if (!failure.facts.has_exception() && failure.quotes.size() < 4 &&
        exit.status.signal != SIGKILL && may_be_its(line.by, line.place) &&
        failure.facts.last_words.find(line.place.quote.text) == std::string::npos)
      AddWords(line, failure);
  }
  AddExit(exit, failure);
  return failure;
}

// The exception lacks the assertion's text, and the assertion has no tag.
void AddAssertions(const LogRun& run, const RankFinder& ranks, std::vector<LogFailure>& failures) {
  bool is_claimed = false;
  for (LogFailure& failure : failures) {
    const Recognition known = Recognise(failure.facts);
    const bool follows =
        known.Is("device_assert") || known.Is("library_launch") || known.Is("library_setup");
    const auto own = std::ranges::find_if(run.assertions, [&](const LoggedLine& line) {
      const int rank = ranks.FailureOf(line.by, {}).facts.id.rank;
      return rank >= 0 ? rank == failure.facts.id.rank : follows && line.by.task == failure.task;
    });
    if (own != run.assertions.end()) AddWords(*own, failure);
    is_claimed |= own != run.assertions.end() || known.is_gpu_fault();
  }
  if (is_claimed || run.assertions.empty()) return;
  const LoggedLine& first = run.assertions[0];
  failures.insert(failures.begin(), ranks.FailureOf(first.by, first.place.quote))
      ->facts.last_words = first.place.quote.text;
}

}  // namespace

std::vector<LogFailure> FailuresIn(const LogRun& run) {
  const RankFinder ranks(run);
  std::vector<LogFailure> failures;
  std::set<int> failed;
  for (const LoggedError& error : run.errors) {
    if (error.weight < LoggedError::Weight::kFromTop) continue;
    // Whatever follows a rank's first error may only follow from it.
    LogFailure failure = FailureBy(error, ranks);
    if (failure.facts.id.rank < 0 || failed.insert(failure.facts.id.rank).second)
      failures.push_back(std::move(failure));
  }
  AddAssertions(run, ranks, failures);
  const bool has_timeouts = std::ranges::any_of(failures, [](const LogFailure& one) {
    return Recognise(one.facts).is_timeout() && !one.facts.has_exception();
  });
  bool is_torn_down = false;
  for (const LoggedExit& exit : run.exits) {
    const LogFailure of_exit = ranks.FailureOf(exit.of, exit.place.quote);
    const int rank = of_exit.facts.id.rank;
    const int signal = exit.status.signal;
    const auto own =
        std::ranges::find(failures, rank, [](const LogFailure& one) { return one.facts.id.rank; });
    // Lightning and srun kill what is left once a rank has failed, and then srun tells of that.
    const bool is_aftermath = exit.was_stopped || (exit.teller == Teller::kOuter && is_torn_down) ||
                              (signal == SIGABRT && has_timeouts);
    is_torn_down |= exit.teller != Teller::kTorchrun;
    if (rank >= 0 && own != failures.end()) {
      AddExit(exit, *own);
    } else if (!is_aftermath) {
      const bool may_have_error = signal == 0 || signal == SIGABRT;
      if (may_have_error && (Attribute(exit, of_exit, failures) || (rank < 0 && !failures.empty())))
        continue;
      failures.push_back(FailureBy(exit, run, ranks));
    }
  }
  return failures;
}

}  // namespace rankrun
