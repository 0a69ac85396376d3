#include "supervisor/monitors/linger_monitor.h"

#include <algorithm>

#include "supervisor/policy/detectors/helper_work.h"
#include "supervisor/sampling/traffic_meter.h"

namespace rankrun {

struct LingerMonitor::Watch {
  struct Traffic {
    TrafficMeter meter;
    Bytes total = 0;
  };

  HelperWork work;
  std::map<ProcessId, Traffic> traffic;

  std::vector<std::string> AtWork(const std::vector<Process>& processes) {
    const std::map<uint64_t, TcpConnection> connections = ListTcpConnections();
    std::map<ProcessId, Traffic> before = std::exchange(traffic, {});
    std::vector<HelperSample> samples;
    for (const Process& process : processes) {
      Traffic& own = traffic[process.id] = std::move(before[process.id]);
      own.total += own.meter.Look({process}, connections, 0, 1min).moved;
      const Transfers io = TransfersOf(process.id.pid);
      samples.push_back({process.id.pid, DescribeProcess(process),
                         io.written + io.from_disk + own.total, process.state == 'D', io.read});
    }
    return work.Observe(samples, Clock::now());
  }
};

LingerMonitor::LingerMonitor(EventLoop& loop, Duration linger, const KeeperPool& keepers,
                             std::function<void(Event)> on_event)
    : period_(std::clamp<Duration>(linger / 10, 50ms, 500ms)),
      keepers_(keepers),
      on_event_(std::move(on_event)),
      next_sample_(loop, [this] { Sample(); }),
      background_(loop) {}

void LingerMonitor::Follow(const Attempt& attempt) {
  if (attempt.is_lingering() == (watch_ != nullptr)) return;
  slots_ = static_cast<int>(attempt.ranks().size());
  watch_ = attempt.is_lingering() ? std::make_shared<Watch>() : nullptr;
  watch_ ? next_sample_.SetAfter(50ms) : next_sample_.Cancel();
}

void LingerMonitor::Sample() {
  using Names = std::vector<std::string>;
  std::vector<Process> processes;
  for (int slot = 0; slot < slots_; ++slot)
    std::ranges::move(keepers_.ProcessesOf(slot), std::back_inserter(processes));
  background_.Run<Names>([this, watch = watch_] { return watch != watch_; },
                         [watch = watch_, processes] { return watch->AtWork(processes); },
                         [this, watch = watch_](std::optional<Names>& names) {
                           if (!names || watch != watch_) return;
                           next_sample_.SetAfter(period_);
                           if (!names->empty()) on_event_(event::HelpersAtWork{std::move(*names)});
                         });
}

}  // namespace rankrun
