#include "supervisor/diagnose/log/last_run.h"

#include "supervisor/diagnose/failure/recognise.h"

namespace rankrun {

namespace {

using ErrorWeight = LoggedError::Weight;

// A batch script may print this much after its job has failed.
constexpr int64_t kLongestEpilogue = 5 * kWentOn;

constexpr int64_t kLongestMessage = 8;

void ForEachList(LogRun& run, LogRun& other, const auto& visit) {
  visit(run.errors, other.errors);
  visit(run.exits, other.exits);
  visit(run.stops, other.stops);
  visit(run.assertions, other.assertions);
  visit(run.suspects, other.suspects);
}

// Those of its exits, its stops and its certain errors, by line.
std::map<int64_t, int64_t> ProgressAtEvidence(const LogRun& run) {
  std::map<int64_t, int64_t> places;
  const auto add = [&](const LogPlace& place) { places[place.quote.line] = place.progress; };
  for (const LoggedExit& exit : run.exits) add(exit.place);
  for (const LoggedStop& stop : run.stops) add(stop.place);
  for (const LoggedError& error : run.errors) {
    if (error.weight == ErrorWeight::kFatal) add(error.place);
  }
  return places;
}

// The line at which the run before the last one ended, where no launcher's greeting shows that.
int64_t EndOfEarlierRun(const LogRun& run) {
  const std::map<int64_t, int64_t> evidence = ProgressAtEvidence(run);
  if (evidence.empty()) return 0;
  // torchrun prints no summary when it restarts the ranks.
  const bool may_have_restarted =
      std::ranges::any_of(run.exits,
                          [](const LoggedExit& exit) {
                            return exit.teller == LoggedExit::Teller::kTorchrun &&
                                   !exit.is_in_summary;
                          }) &&
      std::ranges::none_of(run.exits, &LoggedExit::is_in_summary);
  const auto [last_line, last_progress] = *evidence.rbegin();
  if (run.progress - last_progress >= (may_have_restarted ? kWentOn / 3 : kLongestEpilogue))
    return last_line;
  int64_t end = 0;
  for (auto next = evidence.begin(), one = next++; next != evidence.end(); one = next++) {
    const auto is_over = [&](const auto& list) {
      return !list.empty() && list[0].place.quote.line <= one->first;
    };
    if (next->second - one->second > kWentOn && (is_over(run.exits) || is_over(run.stops)))
      end = one->first;
  }
  // One torchrun tells of a failure once in each attempt.
  std::map<std::pair<int, pid_t>, const LoggedExit*> told;
  for (const LoggedExit& exit : run.exits) {
    if (exit.launcher == 0) continue;
    const LoggedExit* before = std::exchange(told[{exit.of.task, exit.launcher}], &exit);
    if (before != nullptr && (!before->is_in_summary || before->host == exit.host))
      end = std::max(end, before->place.quote.line);
  }
  return end;
}

bool HasOnlyVictims(const LogRun& run) {
  const auto is_victim = [](const LoggedError& error) { return Recognise(error.text).is_victim(); };
  return !run.errors.empty() && std::ranges::all_of(run.errors, is_victim);
}

void WeighErrors(LogRun& run) {
  const std::map<int64_t, int64_t> evidence = ProgressAtEvidence(run);
  // An uncaught exception gives status 1, so after another status one line of training is enough.
  const bool has_other_status = !run.exits.empty() && run.exits[0].status.code > 1;
  const auto is_stale = [&](const LogPlace& place) {
    const auto next = evidence.upper_bound(place.quote.line);
    return (next != evidence.end() ? next->second : run.progress) - place.progress >=
           (has_other_status ? kWentOn / 3 : kWentOn);
  };
  for (LoggedError& error : run.errors) {
    if (error.weight != ErrorWeight::kFatal && is_stale(error.place))
      error.weight = ErrorWeight::kIgnored;
    // Little but the rest of its message has come after it, as in a log that was cut or pasted.
    if (error.weight == ErrorWeight::kMaybeCaught && evidence.empty() &&
        run.progress - error.place.progress < kLongestMessage)
      error.weight = ErrorWeight::kFromTop;
  }
  std::erase_if(run.errors,
                [](const LoggedError& error) { return error.weight == ErrorWeight::kIgnored; });
  std::erase_if(run.suspects, [&](const LoggedLine& line) { return is_stale(line.place); });
  std::erase_if(run.assertions, [&](const LoggedLine& line) { return is_stale(line.place); });
}

}  // namespace

void SettleLastRun(ReadLog& log) {
  if (const int64_t end = EndOfEarlierRun(log.last); end > 0) {
    log.before = log.last;
    ForEachList(log.last, log.before, [&](auto& later, auto& earlier) {
      std::erase_if(later, [&](const auto& one) { return one.place.quote.line <= end; });
      std::erase_if(earlier, [&](const auto& one) { return one.place.quote.line > end; });
    });
    ++log.earlier_failures;
  }
  WeighErrors(log.before);
  WeighErrors(log.last);
  // A node may start after another has failed, and then only miss it.
  if (log.earlier_failures > 0 && HasOnlyVictims(log.last) &&
      log.last.progress - log.before.progress < kWentOn && !HasOnlyVictims(log.before)) {
    AddFile(std::exchange(log.last, {}), "", log.before);
    std::swap(log.last, log.before);
    --log.earlier_failures;
  }
}

void AddFile(LogRun more, const std::string& name, LogRun& run) {
  ForEachList(run, more, [&](auto& all, auto& added) {
    for (auto& one : added) all.emplace_back(std::move(one)).place.quote.file = name;
  });
  run.dumped_in_wait.merge(more.dumped_in_wait);
  run.speakers.merge(more.speakers);
  run.world_size = std::max(run.world_size, more.world_size);
  run.processes += more.processes;
}

}  // namespace rankrun
