#include "supervisor/observe/memory/tree_sampler.h"

#include <cstdlib>

#include "base/thread.h"
#include "host/kernel_features.h"
#include "host/process/activity.h"

namespace rankrun {

namespace {

constexpr Duration kTimeForSegments = 1ms;  // in each round

std::set<FileKey> NamelessFilesOf(const std::vector<Process>& processes) {
  std::set<FileKey> files;
  for (const Process& process : processes) {
    for (const auto& [key, file] : OpenNamelessFiles(process.id.pid)) files.insert(key);
    if (process.state != 'D') files.merge(MappedNamelessFiles(process.id.pid));
  }
  return files;
}

}  // namespace

void TreeSampler::BeginAttempt() {
  meters_.clear();
  named_shared_.Doubt();
}

void TreeSampler::Follow(int rank, RankMeter::Scope scope) {
  meters_.insert_or_assign(rank, RankMeter(std::move(scope), start_)).first->second.Walk();
}

void TreeSampler::TakeNewSegments() {
  const OwnedObjects added = journal_ ? journal_->TakeNewObjects() : OwnedObjects();
  if (added.empty()) return;
  named_shared_.Add(added);
  named_shared_.Doubt();
}

std::vector<MemoryPool> TreeSampler::BeginRound(bool with_cgroups) {
  std::vector<MemoryPool> pools =
      with_cgroups ? pools_.ReadAll() : std::vector{pools_.ReadMachine()};
  machine_ = pools[0];
  TakeNewSegments();
  if (std::abs(machine_.shared - shared_when_counted_) >= kMiB) {
    shared_when_counted_ = machine_.shared;
    named_shared_.Doubt();
  }
  named_shared_.Measure(kTimeForSegments);
  unmeasured_ = named_shared_.Unmeasured(machine_.shared);
  return pools;
}

MemorySample TreeSampler::Sample(int rank) {
  RankMeter& meter = meters_.at(rank);
  meter.Poll(machine_, named_shared_.Of(rank));
  return meter.Sample(UnmeasuredFor(meter));
}

MemoryReading TreeSampler::Read(int rank, bool is_frozen) {
  RankMeter& meter = meters_.at(rank);
  const Duration cpu_before = ThreadCpuTime();
  // Afresh, or a segment that was just unlinked would count both with and without its name.
  if (journal_ && is_frozen) journal_->CatchUp();
  TakeNewSegments();
  named_shared_.Doubt();
  named_shared_.Measure(is_frozen ? Duration::max() : kTimeForSegments);
  MemoryReading reading{.was_frozen = is_frozen, .cost_of_segments = ThreadCpuTime() - cpu_before};
  if (is_frozen) meter.Walk();
  machine_ = pools_.ReadMachine();
  unmeasured_ = named_shared_.Unmeasured(machine_.shared);
  reading.before = Sample(rank);
  reading.is_valid = meter.ReadExactly(SharingOf(rank, is_frozen));
  reading.after = meter.Sample(UnmeasuredFor(meter));
  reading.cost = ThreadCpuTime() - cpu_before;
  return reading;
}

// Each answer is costly, and so is worked out only when first asked for.
RankMeter::Sharing TreeSampler::SharingOf(int rank, bool asks_outsiders) const {
  RankMeter::Sharing sharing;
  sharing.is_of_job = [this, caught_up = false](const FileKey& key) mutable -> std::optional<bool> {
    if (!has_journal_library_) return std::nullopt;
    if (!std::exchange(caught_up, true)) journal_->CatchUp();
    return journal_->Made(key.second);
  };
  sharing.other_ranks_holding =
      [this, rank, holders = std::optional<std::map<FileKey, int>>()](const FileKey& key) mutable {
        if (!holders) {
          holders.emplace();
          for (const auto& [other, meter] : meters_) {
            if (other == rank || meter.is_of_keeper() != meters_.at(rank).is_of_keeper()) continue;
            for (const FileKey& held : NamelessFilesOf(meter.Processes())) ++(*holders)[held];
          }
        }
        return (*holders)[key];
      };
  if (!asks_outsiders) return sharing;
  sharing.is_held_outside =
      [this, held = std::optional<std::set<FileKey>>()](const FileKey& key) mutable {
        if (!held) held = NamelessFilesOf(Outsiders());
        return held->contains(key);
      };
  return sharing;
}

std::vector<Process> TreeSampler::Outsiders() const {
  std::set<pid_t> ours;
  for (const auto& [rank, meter] : meters_) {
    for (const Process& process : WithDescendants(meter.Processes())) ours.insert(process.id.pid);
  }
  std::vector<Process> others;
  for (const pid_t pid : AllPids()) {
    if (auto process = ours.contains(pid) ? std::nullopt : ReadProcess(pid))
      others.push_back(std::move(*process));
  }
  return others;
}

std::vector<Bytes> TreeSampler::OutsiderSizes() const {
  std::vector<Bytes> sizes;
  for (const Process& process : Outsiders())
    sizes.push_back(ReadResidentMemory(process.id.pid).value_or(ResidentMemory()).anonymous);
  return sizes;
}

RankSample TreeSampler::SampleActivity(int rank, bool with_transfers) const {
  const RankMeter& meter = meters_.at(rank);
  const Process main = meter.MainProcess().value_or(Process());
  RankSample sample{.memory = meter.Sample(UnmeasuredFor(meter)), .state = main.state};
  for (const Process& process : meter.Processes()) {
    sample.cpu += process.cpu;
    // /proc lists only the first 31.
    sample.caught_signals |= process.caught_signals | ~uint64_t{0}
                                                          << (KernelShowsSignalHandlers() ? 31 : 0);
    sample.faults += static_cast<int64_t>(process.faults);
    if (process.id == main.id || process.id.pid == meter.leader())
      sample.written += WrittenByMainThread(process.id.pid);
    if (with_transfers) sample.transferred += TransfersOf(process.id.pid).total();
  }
  return sample;
}

}  // namespace rankrun
