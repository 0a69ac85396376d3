#include "supervisor/watch/memory_watch.h"

#include <algorithm>
#include <csignal>
#include <set>

#include "base/exit_codes.h"
#include "signals/tree.h"

namespace rankrun {
namespace {

// Faster than one process touches new huge pages. The interval is what it needs to use the room.
constexpr double kFastestGrowth = 24.0 * kGiB;
constexpr Duration kShortestInterval = 20ms;
constexpr Duration kShortestIntervalWhileClimbing = 3ms;
constexpr Bytes kClimb = 12 * kMiB;  // from one look to the next
constexpr Duration kLongestInterval = 1s;
// Readings that nothing calls for are spaced by this multiple of their cost, for each rank.
constexpr int kRoutineSpacing = 400;
constexpr int kSpacingWhileGrowing = 100;
constexpr Bytes kSurelyOver = 32 * kMiB;

Bytes Noticeable(Bytes total) { return std::max(16 * kMiB, total / 32); }

Duration TimeToUse(Bytes room, Duration shortest = kShortestInterval) {
  const double seconds = std::min(static_cast<double>(room) / kFastestGrowth, 1.0);
  return std::clamp(FromSeconds(seconds), shortest, kLongestInterval);
}

}  // namespace

MemoryWatch::MemoryWatch(MemorySpec spec, int ranks, MemoryPools pools,
                         std::optional<RankCgroups> cgroups, std::function<void(Event)> report)
    : spec_(std::move(spec)),
      rank_count_(ranks),
      pools_(std::move(pools)),
      cgroups_(std::move(cgroups)),
      report_(std::move(report)),
      share_of_node_(pools_.Smallest().limit / ranks) {}

void MemoryWatch::BeginAttempt() {
  ranks_.clear();
  named_shared_.clear();
  job_history_ = shared_history_ = {};
  began_ = guard_at_ = act_on_shortage_at_ = Clock::now();
}

void MemoryWatch::Follow(int rank, pid_t keeper, pid_t leader) {
  Rank& added =
      ranks_
          .try_emplace(rank, Rank{RankMeter(keeper, leader), spec_.max_rss[rank].Of(share_of_node_),
                                  BudgetGauge(spec_.recycle_share)})
          .first->second;
  added.gauge.Track(0, added.budget, Clock::now());
  added.read_at = Clock::now();
  added.meter.Walk();
}

Instant MemoryWatch::Tick(const std::function<OwnedObjects()>& owned, bool journal_changed) {
  const Instant now = Clock::now();
  const bool guard_is_due = now + (kShortestInterval / 2) >= guard_at_;
  const std::vector<MemoryPool> pools =
      guard_is_due ? pools_.ReadAll() : std::vector{pools_.ReadMachine()};
  if (journal_changed || std::abs(pools[0].shared - shared_when_counted_) >= kMiB) {
    shared_when_counted_ = pools[0].shared;
    CountNamedShared(owned());
  }
  for (auto& [number, rank] : ranks_) {
    if (!guard_is_due && now + (kShortestInterval / 2) < rank.poll_at) continue;
    rank.meter.Poll(pools[0], named_shared_[number]);
    CheckBudget(number, rank);
    // While pages may be being copied the estimate stands still; the next reading fills that gap.
    const Usage solid = rank.meter.Solid();
    if (rank.meter.Suspected() - solid.total() < Noticeable(solid.total()))
      rank.history.Add(Clock::now(), solid);

    Bytes room = INT64_MAX;
    if (rank.budget > 0 && !rank.condemned && rank.gauge.NextMark(rank.budget)) {
      const Bytes mark = spec_.recycle_share > 0
                             ? Amount{.share = spec_.recycle_share}.Of(rank.budget)
                             : rank.budget;
      room = mark - rank.meter.Suspected();
    }
    if (cgroups_ && rank.budget > 0) {
      room = std::min(room, cgroups_->Limit(number, rank.budget, solid.shared).value_or(room));
    }
    const bool climbs = solid.total() - std::exchange(rank.last_total, solid.total()) > kClimb;
    rank.poll_at =
        now + TimeToUse(room, climbs ? kShortestIntervalWhileClimbing : kShortestInterval);
  }
  if (guard_is_due) {
    guard_at_ = now + GuardNode(pools);
    Forecast(pools);
  }
  Instant next = guard_at_;
  for (const auto& [number, rank] : ranks_) next = std::min(next, rank.poll_at);
  return next;
}

// An object counts in full for the rank that made it, mapped or not, and for no other.
void MemoryWatch::CountNamedShared(const OwnedObjects& objects) {
  named_shared_.clear();
  std::optional<std::vector<SysvSegment>> segments;
  for (const auto& [object, rank] : objects) {
    if (object.kind == kIpcSharedMemory) named_shared_[rank] += SizeIfPresent(object).value_or(0);
    if (object.kind != kIpcSysvMemory) continue;
    if (!segments) segments = ListSysvSegments();
    const auto segment =
        std::ranges::find(*segments, static_cast<int>(object.inode), &SysvSegment::id);
    if (segment != segments->end()) named_shared_[rank] += segment->resident;
  }
}

bool MemoryWatch::MayRead(const Rank& rank, int cost_multiple) const {
  return Clock::now() - rank.read_at >= rank.reading_cost * cost_multiple;
}

std::optional<Usage> MemoryWatch::Read(int number, Rank& rank) {
  std::optional<std::map<FileKey, int>> holders;
  const auto other_holders = [&](const FileKey& key) {
    if (!holders) {
      holders.emplace();
      for (const auto& [other_number, other] : ranks_) {
        std::map<FileKey, NamelessFile> files;
        for (const Process& process :
             other_number == number ? std::vector<Process>() : other.meter.Processes()) {
          files.merge(OpenNamelessFiles(process.id.pid));
        }
        for (const auto& [held, file] : files) ++(*holders)[held];
      }
    }
    return (*holders)[key];
  };
  const Instant began = Clock::now();
  const Bytes solid = rank.meter.Solid().total();
  const Bytes suspected = rank.meter.Suspected();
  const std::optional<Usage> usage = rank.meter.ReadExactly(other_holders);
  rank.read_at = Clock::now();
  rank.reading_cost = rank.read_at - began;
  if (usage) rank.history.AddAfterGap(rank.read_at, *usage);
  if (usage && suspected > solid) {
    const bool was_true = usage->total() - solid > std::max((suspected - solid) / 4, kMiB);
    rank.false_alarms = was_true ? 0 : std::min(rank.false_alarms + 1, 5);
  }
  return usage;
}

void MemoryWatch::CheckBudget(int number, Rank& rank) {
  if (rank.condemned) return;
  const Bytes solid = rank.meter.Solid().total();
  const Bytes suspected = rank.meter.Suspected();
  rank.gauge.Track(solid, rank.budget, Clock::now());
  // Loaders that allocate and free all the time look like growth, so each false alarm makes the
  // next reading wait four times as long.
  const bool trusted = MayRead(rank, rank.false_alarms == 0 ? 0 : 1 << (2 * rank.false_alarms));
  const std::optional<Bytes> mark =
      rank.budget > 0 ? rank.gauge.NextMark(rank.budget) : std::nullopt;
  if (mark && spec_.enforces &&
      (solid > rank.budget + kSurelyOver ||
       (solid > rank.budget && (trusted || rank.meter.IsSimple())) ||
       (suspected > rank.budget + kSurelyOver && rank.false_alarms == 0))) {
    return Confirm(number, rank);
  }

  std::optional<Usage> usage;
  const Bytes noticeable = Noticeable(solid);
  const bool routine =
      (rank.meter.changed_since_reading() || suspected - solid > noticeable) &&
      Clock::now() - rank.read_at >= 500ms &&
      MayRead(rank, suspected - solid > noticeable && trusted ? kSpacingWhileGrowing
                                                              : kRoutineSpacing * rank_count_);
  if (rank.meter.IsSimple()) {
    usage = rank.meter.Solid();
  } else if (routine || (mark && (solid > *mark + kSurelyOver || (suspected > *mark && trusted) ||
                                  (solid > *mark && MayRead(rank, 10))))) {
    usage = Read(number, rank);
  }
  if (!usage || !mark) return;
  if (spec_.enforces && usage->total() > rank.budget) return Confirm(number, rank);
  if (const std::optional<Crossing> crossing = rank.gauge.Pass(usage->total(), rank.budget)) {
    report_(EventFor(*crossing, SceneOf(number, *usage), rank.budget, false,
                     rank.gauge.ClimbedSteeply(Clock::now())));
  }
}

// Only a tree that stands still gives a reading to kill on. It cannot overshoot meanwhile, either.
void MemoryWatch::Confirm(int number, Rank& rank) {
  std::vector<Process> frozen = Freeze([&] { return ChildrenOf(rank.meter.keeper()); });
  for (const Process& process : frozen) rank.meter.Adopt(process);
  rank.meter.Poll(pools_.ReadMachine(), named_shared_[number]);
  const std::optional<Usage> usage = Read(number, rank);
  if (usage && usage->total() > rank.budget) {
    rank.condemned = true;  // and it stays frozen until it is killed
    return report_(EventFor(Crossing::kOver, SceneOf(number, *usage), rank.budget, true, false));
  }
  std::erase_if(frozen, [](const Process& process) { return process.state == 'T'; });  // not by us
  Thaw(frozen);
}

Bytes MemoryWatch::FloorOf(const MemoryPool& pool) const {
  if (spec_.min_free) return spec_.min_free->Of(pool.limit);
  // A machine freezes long before it is full. A cgroup does not, and jobs are sized to fill one.
  return pool.cgroup.empty() ? std::clamp(pool.limit / 20, 32 * kMiB, 1 * kGiB)
                             : std::clamp(pool.limit / 32, 16 * kMiB, 256 * kMiB);
}

Duration MemoryWatch::GuardNode(const std::vector<MemoryPool>& pools) {
  Duration interval = kLongestInterval;
  for (const MemoryPool& pool : pools) {
    const Bytes floor = FloorOf(pool);
    if (floor == 0 || pool.limit == 0) continue;
    interval = std::min(interval, TimeToUse(pool.available - floor / 2));
    if (pool.available < floor && Clock::now() >= act_on_shortage_at_) ActOnShortage(pool);
  }
  return interval;
}

bool MemoryWatch::JobIsMainUser(const MemoryPool& pool, Bytes job) const {
  if (job < (pool.anonymous + pool.shared) / 20 || job < pool.anonymous / 4) return false;
  if (job >= pool.anonymous / 2) return true;
  // Among many users, the main one is the largest.
  std::set<pid_t> ours;
  for (const auto& [number, rank] : ranks_) {
    for (const Process& process : rank.meter.Processes()) ours.insert(process.id.pid);
  }
  return std::ranges::none_of(AllPids(), [&](pid_t pid) {
    return !ours.contains(pid) &&
           ReadResidentMemory(pid).value_or(ResidentMemory()).anonymous >= job;
  });
}

void MemoryWatch::ActOnShortage(const MemoryPool& pool) {
  const auto total = [&] {
    Bytes sum = 0;
    for (const auto& [number, rank] : ranks_) sum += rank.meter.Solid().total();
    return sum;
  };
  // What an earlier victim holds is about to be free.
  for (const auto& [number, rank] : ranks_) {
    if (rank.condemned && !rank.meter.Processes().empty()) return;
  }
  if (2 * total() < pool.anonymous + pool.shared) {  // copied pages show only in a reading
    for (auto& [number, rank] : ranks_) {
      if (!rank.meter.IsSimple() && MayRead(rank, rank.false_alarms == 0 ? 0 : 20))
        Read(number, rank);
    }
  }
  const std::string shortage =
      fmt::format("{} has {} available of {}; the floor is {} (--min-free-mem)", pool.name(),
                  FormatSize(std::max<Bytes>(pool.available, 0)), FormatSize(pool.limit),
                  FormatSize(FloorOf(pool)));
  const auto largest = std::ranges::max_element(ranks_, {}, [](const auto& entry) {
    return entry.second.condemned ? 0 : entry.second.meter.Solid().total();
  });
  if (largest == ranks_.end() || largest->second.condemned) return;
  if (!JobIsMainUser(pool, total())) {
    act_on_shortage_at_ = Clock::now() + 100ms;
    if (Clock::now() - began_ < 1s || std::exchange(said_shortage_, true)) return;
    return report_(
        event::Noticed{{.what = "is short of memory that others are using",
                        .details = {{"node", shortage}, {"using", FormatSize(total())}}}});
  }
  auto& [number, rank] = *largest;
  rank.condemned = true;
  const Usage usage = rank.meter.Solid();
  Cause cause{.kind = CauseKind::kNodeMemory,
              .exit_code = kExitOutOfMemory,
              .local_rank = number,
              .what = "was stopped before the node ran out of memory",
              .details = {{"node", shortage},
                          {"using", fmt::format("{}, of the job's {}", FormatSize(usage.total()),
                                                FormatSize(total()))}}};
  for (Detail& detail : Diagnose(SceneOf(number, usage)))
    cause.details.push_back(std::move(detail));
  report_(event::Condemned{std::move(cause)});
}

void MemoryWatch::Forecast(const std::vector<MemoryPool>& pools) {
  const Instant now = Clock::now();
  Usage job;
  for (const auto& [number, rank] : ranks_) {
    const Usage usage = rank.meter.Solid();
    job.own += usage.total() - usage.shared;
    job.shared += usage.shared;
  }
  job_history_.Add(now, job);
  shared_history_.Add(now, {.shared = job.shared});
  if (ranks_.empty() || !forecasts_.Due(now, now - began_)) return;

  for (const auto& [number, rank] : ranks_) {
    const std::optional<Leak> leak =
        rank.budget > 0 ? rank.history.FindLeak(rank.budget) : std::nullopt;
    if (!leak || rank.condemned || rank.meter.Solid().total() > rank.budget ||
        !forecasts_.Admits(*leak))
      continue;
    MemoryScene scene = SceneOf(number, rank.meter.Solid());
    scene.trend = leak->trend;
    report_(LeakNotice(scene, *leak, BudgetName(Resource::kRam, rank.budget)));
  }
  const MemoryPool& tightest = *std::ranges::min_element(pools, {}, &MemoryPool::available);
  ForecastForJob(job_history_, job.total() + tightest.available - FloorOf(tightest),
                 fmt::format("the limit of {} ({})", tightest.name(), FormatSize(tightest.limit)),
                 false);
  if (const std::optional<ShmSpace> space = job.shared > 0 ? ReadShmSpace() : std::nullopt) {
    ForecastForJob(shared_history_, job.shared + space->free,
                   fmt::format("the size of /dev/shm ({})", FormatSize(space->size)), true);
  }
}

// Ranks fill the node together, so the forecast is the job's and names the rank that grows most.
void MemoryWatch::ForecastForJob(const History& history, Bytes limit, const std::string& name,
                                 bool of_shared) {
  const std::optional<Leak> leak = history.FindLeak(limit);
  if (!leak) return;
  const auto trend_of = [&](const Rank& rank) {
    return rank.history.FindTrend(leak->trend.over).value_or(Trend());
  };
  const auto& [number, rank] = *std::ranges::max_element(ranks_, {}, [&](const auto& entry) {
    const Usage growth = trend_of(entry.second).growth;
    return of_shared ? growth.shared : growth.total();
  });
  MemoryScene scene = SceneOf(number, rank.meter.Solid());
  scene.trend = trend_of(rank);
  if (forecasts_.Admits({*scene.trend})) report_(LeakNotice(scene, *leak, name));
}

MemoryScene MemoryWatch::SceneOf(int number, const Usage& usage) const {
  return {.rank = number,
          .usage = usage,
          .trend = ranks_.at(number).history.FindTrend(),
          .recycles = spec_.recycle_share > 0};
}

}  // namespace rankrun
