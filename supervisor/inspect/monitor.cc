#include "supervisor/inspect/monitor.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "host/activity.h"
#include "host/net.h"

namespace rankrun {
namespace {

constexpr size_t kRecentSamples = 60;
constexpr double kWorkingFaults = 200;  // a second

std::optional<Bytes> IfSet(Bytes budget) {
  return budget > 0 ? std::optional(budget) : std::nullopt;
}

const char* NameOfState(char state) {
  return state == 'R'                   ? "running"
         : state == 'D'                 ? "in-kernel"
         : state == 'T' || state == 't' ? "stopped"
                                        : "sleeping";
}

}  // namespace

void Monitor::BeginAttempt() {
  const Instant now = Clock::now();
  ranks_.assign(spec_.ranks, {.output_at = now, .active_at = now, .paced_at = now});
}

void Monitor::ForgetStillness() {
  for (Rank& rank : ranks_) rank.active_at = Clock::now();
}

void Monitor::EndStackDump(const std::map<int, Bytes>& written) {
  --dumps_;
  for (const auto& [number, bytes] : written) ranks_.at(number).prompted += bytes;
}

void Monitor::Add(const std::map<int, RankSample>& samples) {
  const Instant now = Clock::now();
  for (const auto& [number, sample] : samples) {
    Rank& rank = ranks_.at(number);
    if (dumps_ == 0) NoteOutput(number, sample, now);
    rank.latest = sample;
    if (now - rank.paced_at < 900ms) continue;
    const double seconds = ToSeconds(now - std::exchange(rank.paced_at, now));
    const RankSample before = std::exchange(rank.paced, sample);
    const bool was_busy = rank.busy();
    rank.cpu_share = std::max(ToSeconds(sample.cpu - before.cpu), 0.0) / seconds;
    if ((was_busy && !rank.busy()) ||
        static_cast<double>(sample.transferred - before.transferred) > kWorkingTransfer * seconds ||
        static_cast<double>(sample.faults - before.faults) > kWorkingFaults * seconds ||
        std::abs(sample.usage.total() - before.usage.total()) > 4 * kMiB) {
      rank.active_at = now;
    }
    rank.recent.push_back(sample.usage.total());
    if (rank.recent.size() > kRecentSamples) rank.recent.pop_front();
  }
}

void Monitor::NoteOutput(int number, const RankSample& sample, Instant now) {
  Rank& rank = ranks_.at(number);
  const Bytes written =
      std::max<Bytes>(sample.written - std::exchange(rank.written, sample.written), 0);
  const Bytes prompted = std::min(written, rank.prompted);
  rank.prompted -= prompted;
  const Bytes teed = logs_.BytesTeed(number);
  if (written > prompted || teed != rank.logged) rank.output_at = rank.active_at = now;
  rank.logged = teed;
}

std::string Monitor::State() const {
  if (job_.state().leaving) return "stopping";
  if (!job_.has_ranks_running()) {
    return job_.state().succeeded ? "waiting for other nodes to finish"
           : job_.state().done    ? "waiting"
                                  : "cleaning up";
  }
  if (job_.attempt()->is_stopping()) return "stopping";
  return job_.is_preflight()         ? "preflight"
         : job_.attempt()->recycle() ? "checkpointing"
                                     : "running";
}

JobVitals Monitor::Vitals() const {
  const Ledger& ledger = job_.plan().ledger;
  JobVitals vitals{.run_id = spec_.run_id,
                   .host = HostName(),
                   .pid = getpid(),
                   .command = spec_.title.substr(0, 1000),
                   .state = State(),
                   .uptime_seconds = ToSeconds(Clock::now() - began_),
                   .attempts = ledger.attempts,
                   .restarts = ledger.restarts,
                   .max_restarts = job_.plan().max_restarts,
                   .recycles = ledger.recycles,
                   .reforms = ledger.reforms,
                   .nodes = job_.seat().nodes};
  for (int number = 0; number < std::ssize(ranks_); ++number) {
    vitals.ranks.push_back(VitalsOf(number));
    vitals.ranks.back().host = vitals.host;
  }
  return vitals;
}

RankVitals Monitor::VitalsOf(int number) const {
  const Rank& rank = ranks_[number];
  const RankHistory& history = job_.attempt()->ranks()[number];
  const RankSample sample = history.tree_empty
                                ? RankSample{.cpu = rank.latest.cpu, .budget = rank.latest.budget}
                                : rank.latest;
  const Usage& usage = sample.usage;
  RankVitals vitals{.rank = job_.seat().first_rank + number,
                    .local_rank = number,
                    .pid = history.pid,
                    .state = !history.running()      ? "exited"
                             : sample.processes == 0 ? "starting"
                                                     : NameOfState(sample.state),
                    .processes = sample.processes,
                    .cpu_seconds = ToSeconds(sample.cpu),
                    .cpu_percent = history.tree_empty ? 0 : std::round(rank.cpu_share * 100),
                    .ram_bytes = usage.total(),
                    .own_bytes = usage.own,
                    .helper_bytes = usage.helpers + usage.copied,
                    .shared_bytes = usage.shared,
                    .ram_budget_bytes = IfSet(sample.budget),
                    .trend_bytes_per_second = sample.bytes_per_second,
                    .seconds_since_output = ToSeconds(Clock::now() - rank.output_at),
                    .recent_ram_bytes = {rank.recent.begin(), rank.recent.end()}};
  if (history.end) vitals.exit_code = history.end->status.shell_code();
  const auto note_limit = [&](Bytes room, std::optional<double> rate) {
    if (rate.value_or(0) <= 0) return;
    const double seconds = static_cast<double>(std::max<Bytes>(room, 0)) / *rate;
    vitals.seconds_to_limit = std::min(vitals.seconds_to_limit.value_or(seconds), seconds);
  };
  note_limit(sample.room, sample.bytes_per_second);
  if (const std::optional<VramUse> vram = history.tree_empty ? std::nullopt : vram_.UseOf(number)) {
    vitals.vram_bytes = vram->used;
    vitals.vram_budget_bytes = IfSet(vram->budget);
    if (vram->limit) note_limit(*vram->limit - vram->used, vram->bytes_per_second);
  }
  return vitals;
}

}  // namespace rankrun
