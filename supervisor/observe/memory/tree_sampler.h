#pragma once

#include <memory>
#include <vector>

#include "host/ipc/journal.h"
#include "supervisor/observe/memory/named_shared.h"
#include "supervisor/observe/memory/rank_meter.h"

namespace rankrun {

// Measures the ranks' trees. Any of it can wait for as long as a process is stuck.
class TreeSampler {
 public:
  // `journal` may be null. Without the library it has only claims.
  TreeSampler(MemoryPools pools, std::shared_ptr<Journal> journal, bool has_journal_library)
      : pools_(std::move(pools)),
        journal_(std::move(journal)),
        has_journal_library_(has_journal_library) {}

  void BeginAttempt();
  void Follow(int rank, RankMeter::Scope scope);
  // Measures what all ranks' samples rest on. Returns the machine, and the cgroups if asked.
  std::vector<MemoryPool> BeginRound(bool with_cgroups);
  MemorySample Sample(int rank);
  // For a frozen tree it spares no cost, and asks all the machine's processes what they hold.
  MemoryReading Read(int rank, bool is_frozen);
  RankSample SampleActivity(int rank, bool with_transfers) const;
  std::vector<Bytes> OutsiderSizes() const;

  RankMeters& meters() { return meters_; }

 private:
  void TakeNewSegments();
  std::vector<Process> Outsiders() const;
  RankMeter::Sharing SharingOf(int rank, bool asks_outsiders) const;

  // The journal does not tell a command's ranks apart, so named segments stay the whole command's.
  Bytes UnmeasuredFor(const RankMeter& meter) const {
    return meter.is_of_keeper() ? unmeasured_ : 0;
  }

  MemoryPools pools_;
  std::shared_ptr<Journal> journal_;
  bool has_journal_library_;

  JobStart start_ = JobStart::Now();
  RankMeters meters_;
  NamedShared named_shared_;
  MemoryPool machine_;
  Bytes unmeasured_ = 0;
  Bytes shared_when_counted_ = 0;
};

}  // namespace rankrun
