#include "supervisor/diagnose/memory/growth.h"

#include <algorithm>
#include <utility>

namespace rankrun {

namespace {

constexpr int kInquiriesForRoom = 12;
constexpr Bytes kLeastStep = 4 * kMiB;
constexpr size_t kRoundsKept = 5;
// Of the measured growth. Estimates from a few items are rough, and memory has overheads.
constexpr double kExplains = 0.35;
constexpr double kWorthNaming = 0.15;
constexpr double kCannotBeNew = 4;

double Ratio(Bytes part, Bytes whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<Bytes>(whole, 1));
}

}  // namespace

bool LevelsOff(const GrowthCause& cause) {
  double to_come = 0;
  for (const Grower& grower : cause.growers) {
    const Holder& holder = grower.holder;
    if (holder.capacity == 0) return false;
    to_come += Ratio(holder.ram + holder.device, holder.added) *
               static_cast<double>(holder.capacity - holder.count) * std::max(grower.workers, 1);
  }
  return cause.kind == GrowthCause::Kind::kHolders && to_come < static_cast<double>(cause.room);
}

// The lowest of the last twentieth of the time, so that a step's own peaks do not count.
GrowthTracker::Reading GrowthTracker::FloorWith(const Reading& reading) {
  const Duration window =
      std::min<Duration>((reading.at - began_at_.value_or(reading.at)) / 20, 30s);
  recent_.push_back(reading);
  while (reading.at - recent_.front().at > window) recent_.pop_front();
  Reading floor = std::ranges::min(recent_, {}, [](const Reading& one) { return one.ram.total(); });
  floor.vram = std::ranges::min(recent_, {}, &Reading::vram).vram;
  // Copies show only at an exact reading, and renewal may take them away right after it.
  floor.ram.copied = reading.ram.copied;
  floor.at = reading.at;
  return floor;
}

std::optional<int> GrowthTracker::Observe(const Reading& reading) {
  if (std::exchange(steps_began_at_, reading.steps_began_at) != reading.steps_began_at ||
      !began_at_) {
    began_at_ = reading.at;
    steps_ = {};
    recent_.clear();
    causes_ = {};
    first_round_ = last_number_ + 1;
    first_reading_ = reading;
  }
  const Reading floor = FloorWith(reading);
  const std::array used = {floor.ram.total(), floor.vram};
  const std::array limits = {reading.ram.total() + reading.ram_room,
                             reading.vram + reading.vram_room};
  bool is_due = false;
  for (size_t at = 0; at < used.size(); ++at) {
    if (used.at(at) == 0) continue;
    if (!steps_.at(at)) {
      steps_.at(at) = std::max((limits.at(at) - used.at(at)) / kInquiriesForRoom, kLeastStep);
      marks_.at(at) =
          std::max(used.at(at) + *steps_.at(at) / 2, steps_began_at_ ? 0 : limits.at(at) / 5);
    }
    // Others may have taken the room since.
    steps_.at(at) = std::clamp(limits.at(at) / kInquiriesForRoom, kLeastStep, *steps_.at(at));
    if (used.at(at) < marks_.at(at)) continue;
    marks_.at(at) = used.at(at) + *steps_.at(at);
    is_due = true;
  }
  if (!is_due) return std::nullopt;
  rounds_[++last_number_] = {floor};
  if (rounds_.size() > kRoundsKept) rounds_.erase(rounds_.begin());
  return last_number_;
}

void GrowthTracker::Add(int64_t process, bool is_worker, int workers, const Census& census) {
  const auto round = rounds_.find(census.number);
  if (round == rounds_.end() ||
      !round->second.answers.try_emplace(process, Answer{is_worker, census}).second)
    return;
  round->second.workers = workers;
  if (census.number != last_number_ || census.number < first_round_) return;
  // An agent skips questions while it is busy, and that refutes nothing.
  const auto earlier = rounds_.find(last_number_ - 2);
  const bool can_compare = earlier != rounds_.end() && !earlier->second.answers.empty();
  for (const Resource resource : {Resource::kRam, Resource::kVram}) {
    Conclusion& known = causes_.at(resource == Resource::kVram ? 1 : 0);
    std::optional<GrowthCause> cause = Explain(resource);
    // A variable that is out of sight for one census has not stopped leaking.
    const bool stands = known.cause && known.round == last_number_ - 1 &&
                        (!cause || (cause->growers.empty() && !known.cause->growers.empty()));
    if (!stands && (cause || can_compare)) known = {std::move(cause), last_number_};
  }
}

Bytes GrowthTracker::GrowthSince(const Reading& then, Resource resource) const {
  const Reading& now = rounds_.at(last_number_).floor;
  return resource == Resource::kVram ? now.vram - then.vram : now.ram.total() - then.ram.total();
}

std::vector<Grower> GrowthTracker::GrowersOf(Resource resource) const {
  const Round& round = rounds_.at(last_number_);
  const auto asked = std::ranges::count_if(
      round.answers, [](const auto& entry) { return entry.second.is_worker; });
  const double scale = asked > 0 ? std::max(Ratio(round.workers, asked), 1.0) : 1;
  std::map<std::pair<bool, std::string>, Grower> by_path;
  for (const auto& [process, answer] : round.answers) {
    for (const Holder& holder : answer.census.holders) {
      if (holder.added <= 0 || !rounds_.contains(holder.since)) continue;
      const Reading& then = rounds_.at(holder.since).floor;
      const Bytes measured = GrowthSince(then, resource);
      if (measured < kLeastStep) continue;
      const double bytes =
          static_cast<double>(resource == Resource::kVram ? holder.device : holder.ram) *
          (answer.is_worker ? scale : 1);
      Grower& grower =
          by_path.try_emplace({answer.is_worker, holder.path}, Grower{holder}).first->second;
      grower.workers = answer.is_worker ? round.workers : 0;
      grower.bytes_per_second += bytes / ToSeconds(round.floor.at - then.at);
      grower.share += bytes / static_cast<double>(measured);
    }
  }
  std::vector<Grower> growers;
  for (const auto& [path, grower] : by_path) {
    if (grower.share < kCannotBeNew) growers.push_back(grower);
  }
  std::ranges::stable_sort(growers, std::greater(), &Grower::share);
  return growers;
}

std::optional<GrowthCause> GrowthTracker::Explain(Resource resource) const {
  const Round& round = rounds_.at(last_number_);
  const int since = std::max(last_number_ - 2, rounds_.begin()->first);
  // What start-up took would drown out what has grown since.
  const Reading& then = since < first_round_ ? first_reading_ : rounds_.at(since).floor;
  const Bytes measured = GrowthSince(then, resource);
  if (measured < kLeastStep) return std::nullopt;
  GrowthCause cause{
      .growers = GrowersOf(resource),
      .bytes_per_second = static_cast<double>(measured) / ToSeconds(round.floor.at - then.at),
      .room = resource == Resource::kVram ? round.floor.vram_room : round.floor.ram_room};
  for (const auto& [process, answer] : round.answers) {
    if (answer.is_worker || resource != Resource::kVram) continue;
    cause.gpu_allocated = answer.census.gpu_allocated;
    cause.gpu_reserved = answer.census.gpu_reserved;
  }
  GrowthCause named = cause;
  std::erase_if(named.growers, [](const Grower& one) { return one.share < kWorthNaming; });
  named.growers.resize(std::min<size_t>(named.growers.size(), 3));
  double explained = 0;
  for (const Grower& grower : named.growers) explained += grower.share;
  if (explained >= kExplains) {
    // One that has a bound explains growth so far, but is no leak beside one that has none.
    std::erase_if(named.growers, [](const Grower& one) {
      return one.holder.capacity > 0 && one.holder.count >= one.holder.capacity;
    });
    std::stable_partition(named.growers.begin(), named.growers.end(),
                          [](const Grower& one) { return one.holder.capacity == 0; });
    return named.growers.empty() ? std::nullopt : std::optional(named);
  }

  const Bytes copied = Difference(round.floor.ram, then.ram).copied;
  if (resource == Resource::kRam && 2 * copied > measured)
    return ExplainCopying(std::move(cause), round.floor.ram.copied);
  // What follows rests on nothing having been found, which takes three censuses.
  return since == last_number_ - 2 && since >= first_round_
             ? ExplainByAllocator(std::move(cause), resource, rounds_.at(since))
             : std::nullopt;
}

std::optional<GrowthCause> GrowthTracker::ExplainCopying(GrowthCause cause, Bytes copied) const {
  const Round& round = rounds_.at(last_number_);
  cause.kind = GrowthCause::Kind::kCopiedAfterFork;
  cause.growers.clear();
  for (const auto& [process, answer] : round.answers) {
    for (const Holder& holder : answer.census.holders) {
      const double share = Ratio(holder.objects * round.workers, copied);
      // A worker reads its dataset, and may never touch whatever else it has inherited.
      if (answer.is_worker && holder.added == 0 && holder.path.starts_with("dataset") &&
          share >= kExplains && (cause.growers.empty() || share > cause.growers[0].share))
        cause.growers = {{holder, round.workers, cause.bytes_per_second, share}};
    }
  }
  return cause.growers.empty() ? std::nullopt : std::optional(cause);
}

std::optional<GrowthCause> GrowthTracker::ExplainByAllocator(GrowthCause cause, Resource resource,
                                                             const Round& earlier) const {
  using enum GrowthCause::Kind;
  const Round& round = rounds_.at(last_number_);
  const bool of_gpu = resource == Resource::kVram;
  const Bytes measured = GrowthSince(earlier.floor, resource);
  Bytes freed = 0;
  Bytes searched = 0;  // the growth of processes whose containers have all been seen
  for (const auto& [process, answer] : round.answers) {
    if (!earlier.answers.contains(process)) continue;
    const Census& now = answer.census;
    const Census& then = earlier.answers.at(process).census;
    const auto unused = [&](const Census& census) {
      return of_gpu ? census.gpu_reserved.value_or(0) - census.gpu_allocated.value_or(0)
                    : census.heap_free.value_or(0);
    };
    if (of_gpu || (now.heap_free && then.heap_free)) freed += unused(now) - unused(then);
    // A preallocated array that is being filled grows in no container, and maps nothing new.
    if (now.is_whole && then.is_whole)
      searched += of_gpu ? now.gpu_reserved.value_or(0) - then.gpu_reserved.value_or(0)
                         : std::min(now.resident - then.resident, now.writable - then.writable);
  }
  const bool is_freed = 2 * freed > measured;
  std::erase_if(cause.growers, [&](const Grower& one) {
    return is_freed && !of_gpu ? !one.holder.has_tensors && !one.holder.has_graphs
                               : !one.holder.is_unweighed;
  });
  cause.growers.resize(std::min<size_t>(cause.growers.size(), 1));
  cause.kind = is_freed                ? kKeptByAllocator
               : cause.growers.empty() ? kOutsideContainers
                                       : kUnweighedGraphs;
  return cause.kind != kOutsideContainers || 2 * searched > measured ? std::optional(cause)
                                                                     : std::nullopt;
}

}  // namespace rankrun
