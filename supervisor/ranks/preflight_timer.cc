#include "supervisor/ranks/preflight_timer.h"

#include "supervisor/ranks/error_file.h"

namespace rankrun {

namespace {

// The rank to blame is one that is not merely waiting for the others, if there is one.
event::Trouble BlameForSlowPreflight(const std::map<int, FailureFacts>& notes, Duration timeout) {
  const FailureFacts& note = std::ranges::min_element(notes, {}, [](auto& one) {
                               return one.second.waited_for_peers;
                             })->second;
  return {event::Trouble::Remedy::kKillRank,
          {.kind = CauseKind::kHang,
           .rank = note.id,
           .facts = {SlowPreflight{timeout, note.waited_for_peers}},
           .traceback = note.traceback,
           .blames_peer = note.waited_for_peers}};
}

}  // namespace

PreflightTimer::PreflightTimer(EventLoop& loop, Duration timeout, const Attempt& attempt,
                               const RankLogs& logs, std::function<void(Event)> on_event)
    : ends_at_(Clock::now() + timeout),
      background_(loop),
      timer_(loop, [this, timeout, &attempt, &logs, on_event = std::move(on_event)] {
        using Notes = std::map<int, FailureFacts>;
        Notes blank;
        std::map<int, std::string> files;
        for (int rank = 0; rank < std::ssize(attempt.ranks()); ++rank) {
          if (!attempt.ranks()[rank].running()) continue;
          blank[rank] = {.id = attempt.ranks()[rank].id};
          files[rank] = logs.ErrorFile(rank);
        }
        if (blank.empty()) return;
        const auto read = [files, notes = blank]() mutable {
          for (auto& [rank, note] : notes) ReadFailureFiles({files.at(rank)}, note);
          return notes;
        };
        background_.Run<Notes>(5s, read, [=](const std::optional<Notes>& notes) {
          on_event(BlameForSlowPreflight(notes.value_or(blank), timeout));
        });
      }) {
  timer_.SetAt(ends_at_);
}

}  // namespace rankrun
