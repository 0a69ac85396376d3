#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "supervisor/policy/detectors/findings.h"

namespace rankrun {

// Knows how often the job saves, and whether a rank's memory will last until the next save.
class SaveForecast {
 public:
  void BeginAttempt(Instant now);
  void NoteStepsBegan(Instant at);
  // `key` tells one rank's use of one resource from the others.
  void Observe(int key, Bytes used);
  void NoteSave(Instant now);
  // The most that it will use before the next save. Call it once for each key, after NoteSave.
  Bytes UseAtNextSave(int key, const Outlook& outlook);

  std::optional<Duration> TimeToNextSave(Instant now) const;
  int saves() const { return saves_; }  // in this attempt

 private:
  struct Use {
    Bytes peak = 0;  // since the last save
    std::optional<Bytes> at_last_save;
  };

  std::map<int, Use> uses_;
  std::deque<Duration> intervals_;  // the latest, of any attempt
  Instant since_;
  int saves_ = 0;
};

}  // namespace rankrun
