#pragma once

#include "base/console.h"
#include "base/fd.h"
#include "in_rank/journal/output_ring.h"
#include "supervisor/model/last_words.h"

namespace rankrun {

// What each keeper's processes have printed lately, as the journal's library copies it. Any thread
// may use it.
class OutputRings {
 public:
  explicit OutputRings(int slots);

  // Their part of JOURNAL_VARIABLE. Empty if there are none.
  std::string Setting() const;
  StderrLines ReadErrors(int slot, Instant since) const;
  // Since the last call, of the keeper that has made the fewest but some.
  int64_t TakeSteps(int slots) const;

  // What the slot's processes write to these files counts as printed, if they `are_kept`.
  void NoteStreams(int slot, const PerStream<Fd>& streams, TerminalSize terminal,
                   bool are_kept) const;
  uint64_t CountPrinted(int slot) const;
  // Up to the ring's end, at most. A cell's number shows whether it is still, or yet, that one.
  std::vector<OutputCell> ReadPrinted(int slot, uint64_t from, uint64_t to) const;
  // Gives back the memory of the cells before `to`, from the page that has `from` on.
  void ReleasePrinted(int slot, uint64_t from, uint64_t to) const;

 private:
  template <typename T>
  T ReadAt(int slot, size_t offset) const;

  Fd file_;
};

Instant TimeOf(const OutputCell& cell, Instant now);
inline std::string_view TextOf(const OutputCell& cell) {
  return {cell.text, std::min<size_t>(cell.length, kCellText)};
}

}  // namespace rankrun
