#include "supervisor/watch/rank_sample.h"

#include "host/activity.h"

namespace rankrun {

RankSample TakeSample(const WatchedRank& rank, Bytes room_on_node, bool with_transfers) {
  RankSample sample{.usage = rank.meter.Solid(), .budget = rank.budget};
  sample.room =
      rank.budget > 0 ? std::min(rank.budget - sample.usage.total(), room_on_node) : room_on_node;
  sample.bytes_per_second = rank.history.SteadyRate();
  const Process main = rank.meter.MainProcess().value_or(Process());
  sample.state = main.state;
  for (const Process& process : rank.meter.Processes()) {
    ++sample.processes;
    sample.cpu += process.cpu;
    sample.faults += static_cast<int64_t>(process.faults);
    if (process.id == main.id || process.id.pid == rank.meter.leader())
      sample.written += WrittenByMainThread(process.id.pid);
    if (with_transfers) sample.transferred += TransferredBy(process.id.pid);
  }
  return sample;
}

}  // namespace rankrun
