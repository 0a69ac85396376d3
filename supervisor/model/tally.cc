#include "supervisor/model/tally.h"

#include <map>

namespace rankrun {

namespace {

constexpr size_t kMostTallies = 128;
constexpr size_t kMostLines = 8;

// A group that is made again counts from 0.
int64_t EnteredSince(const CollectiveState& now, const CollectiveState& before) {
  int64_t entered = 0;
  for (const GroupCount& count : now.counts) {
    const auto earlier = std::ranges::find(before.counts, count.group, &GroupCount::group);
    const bool goes_on = earlier != before.counts.end() && earlier->entered <= count.entered;
    entered += count.entered - (goes_on ? earlier->entered : 0);
  }
  return entered;
}

}  // namespace

void TallyLog::Add(Tally tally) {
  tally.spent.collectives = EnteredSince(tally.state, latest_.state);
  if (tally.works) worked_at_ = tally.at;
  // After a timeout, an exit handler may wait once more, but for less long.
  if (!tally.stack.empty() && (tally.state.waits || tally.state.on_gpu) &&
      (!last_wait_ || tally.state.stayed_for >= last_wait_->state.stayed_for ||
       EnteredSince(tally.state, last_wait_->state) > 1))
    last_wait_ = tally;
  latest_ = tally;
  if (was_paused_) {
    was_paused_ = tally.spent.collectives == 0;
    tally.spent = {.collectives = tally.spent.collectives};
  } else {
    longest_gap_ = std::max(longest_gap_, tally.gap);
  }
  total_.Add(tally.spent);
  recent_.push_front({tally.at,
                      tally.spent,
                      std::move(tally.lines),
                      {.still_for = tally.state.still_for},
                      tally.gap});
  if (recent_.size() > kMostTallies) recent_.pop_back();
}

void TallyLog::NoteResumed() {
  was_paused_ = true;
  recent_.clear();
}

TimeSpent TallyLog::Lately() const {
  TimeSpent spent;
  for (auto tally = recent_.begin(); tally != recent_.end() && spent.lasted < kSlice; ++tally)
    spent.Add(tally->spent);
  return spent;
}

Duration TallyLog::UsualGap() const {
  std::vector<Duration> gaps;
  for (const Tally& tally : recent_) {
    if (tally.spent.collectives > 0) gaps.push_back(tally.gap);
  }
  std::ranges::sort(gaps);
  return gaps.empty() ? longest_gap_ : gaps[gaps.size() / 2];
}

std::vector<TimeSpent> TallyLog::Slices() const {
  std::vector<TimeSpent> slices;
  TimeSpent slice;
  // A longer pause is a save or an evaluation. It counts against a rank only as far as that waits
  // for its loader.
  const Duration longest_step = std::max<Duration>(3 * UsualGap(), 1500ms);
  Instant pause_began_at = Instant::max();
  for (const Tally& tally : recent_) {
    if (tally.state.still_for > longest_step)
      pause_began_at = std::min(pause_began_at, tally.at - tally.state.still_for);
    if (tally.gap > longest_step)
      pause_began_at = std::min(pause_began_at, tally.at - tally.spent.lasted / 2 - tally.gap);
    TimeSpent spent = tally.spent;
    if (tally.at > pause_began_at)
      spent.waited = spent.lasted - std::min(spent.loading, spent.lasted);
    slice.Add(spent);
    if (slice.lasted >= kSlice && std::ssize(slices) < kMostSlices)
      slices.push_back(std::exchange(slice, {}));
  }
  return slices;
}

std::vector<LineTime> TallyLog::BusiestLines() const {
  std::map<std::pair<std::string, int>, Duration> times;
  TimeSpent spent;
  for (auto tally = recent_.begin(); tally != recent_.end() && spent.lasted < 3 * kSlice; ++tally) {
    spent.Add(tally->spent);
    for (const LineTime& line : tally->lines) times[{line.file, line.line}] += line.time;
  }
  std::vector<LineTime> lines;
  lines.reserve(times.size());
  for (const auto& [place, time] : times)
    lines.push_back({place.first, place.second, FromSeconds(spent.ShareOf(time))});
  std::ranges::stable_sort(lines, std::greater(), &LineTime::time);
  lines.resize(std::min(lines.size(), kMostLines));
  return lines;
}

}  // namespace rankrun
