#include "supervisor/ranks/preflight_timer.h"

#include "supervisor/ranks/evidence.h"
#include "supervisor/report/preflight_diagnosis.h"

namespace rankrun {

PreflightTimer::PreflightTimer(EventLoop& loop, Duration timeout, const Attempt& attempt,
                               const RankLogs& logs, std::function<void(Event)> on_event)
    : ends_at_(Clock::now() + timeout),
      background_(loop),
      timer_(loop, [this, timeout, &attempt, &logs, on_event = std::move(on_event)] {
        using Notes = std::map<int, Evidence>;
        Notes blank;
        std::map<int, std::string> files;
        for (int rank = 0; rank < std::ssize(attempt.ranks()); ++rank) {
          if (!attempt.ranks()[rank].running()) continue;
          blank[rank] = {};
          files[rank] = logs.ErrorFile(rank);
        }
        if (blank.empty()) return;
        const auto read = [files] {
          Notes notes;
          for (const auto& [rank, path] : files) notes[rank] = ReadErrorEvidence(path);
          return notes;
        };
        background_.Run<Notes>(5s, read, [=](const std::optional<Notes>& notes) {
          on_event(BlameForSlowPreflight(notes.value_or(blank), timeout));
        });
      }) {
  timer_.SetAt(ends_at_);
}

}  // namespace rankrun
