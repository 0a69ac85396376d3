#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "base/units.h"

namespace rankrun {

// Goes through one rank's loader workers, one at a time. Each renews itself if it has grown enough.
class RenewalRounds {
 public:
  struct Question {
    int64_t worker = 0;
    Bytes least_growth = 0;
    Bytes room = 0;  // by which it may grow while its successor starts
  };

  // The rank is over its mark. `is_draining` means that old workers have yet to leave.
  void NoteDue(const std::vector<int64_t>& workers, bool is_draining, Bytes used, Bytes limit,
               Instant now);
  void NoteAnswer(int64_t worker, bool was_renewed, Bytes growth);
  std::optional<Question> NextQuestion(Instant now);
  // What the workers have grown by, once the rank has stayed over its mark with none worth
  // renewing.
  std::optional<Bytes> FreesTooLittle() const;

 private:
  std::deque<int64_t> waiting_;
  std::optional<int64_t> asked_;
  Bytes least_growth_ = 0;
  Bytes room_ = 0;
  Instant asked_at_;
  Instant due_at_;
  Instant next_round_at_;
  Instant futile_since_;
  int unanswered_ = 0;  // in this round, like the next
  Bytes growth_ = 0;
  std::optional<Bytes> futile_growth_;
};

}  // namespace rankrun
