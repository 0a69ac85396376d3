#include "supervisor/model/tally.h"

#include <map>

namespace rankrun {

namespace {

constexpr size_t kMostTallies = 128;
constexpr size_t kMostLines = 8;
constexpr size_t kMostTimings = 3;

// A group that is made again counts from 0.
int64_t EnteredSince(const std::vector<GroupCount>& now, const std::vector<GroupCount>& before) {
  int64_t entered = 0;
  for (const GroupCount& count : now) {
    const auto earlier = std::ranges::find(before, count.group, &GroupCount::group);
    const bool goes_on = earlier != before.end() && earlier->entered <= count.entered;
    entered += count.entered - (goes_on ? earlier->entered : 0);
  }
  return entered;
}

}  // namespace

const GroupCount* CollectiveState::CountOf(const std::string& group) const {
  const auto found = std::ranges::find(counts, group, &GroupCount::group);
  return found == counts.end() ? nullptr : &*found;
}

bool CollectiveState::IsOverdue(Duration slack) const {
  return std::ranges::any_of(counts, [&](const GroupCount& count) {
    // Without a recorder, it is not known in which group it waits.
    const bool waits = std::ranges::count(calls, count.group, &Collective::group) > 0 ||
                       (!count.is_recorded && waits_for_gpu());
    return waits && count.on_gpu() && count.timeout > 0s && still_for + slack >= count.timeout;
  });
}

void TallyLog::Add(Tally tally) {
  tally.spent.collectives = EnteredSince(tally.counts, latest_.counts);
  if (std::max(tally.gap, tally.still_for) > LongestStep()) timings_.clear();
  if (!tally.dumps.empty()) dumps_ = std::move(tally.dumps);
  tally.is_last |= latest_.is_last && tally.spent.collectives == 0;
  latest_ = tally;
  RememberWait(tally.at);
  if (was_paused_) {
    was_paused_ = tally.spent.collectives == 0;
    tally.spent = {.collectives = tally.spent.collectives};
  } else {
    longest_gap_ = std::max(longest_gap_, tally.gap);
  }
  total_.Add(tally.spent);
  recent_.push_front(
      {tally.at, tally.spent, std::move(tally.lines), {}, tally.still_for, {}, tally.gap});
  if (recent_.size() > kMostTallies) recent_.pop_back();
}

void TallyLog::Add(const RecorderStatus& status) {
  if (status.moves != status_.moves) {
    if (!was_paused_ && moved_at_ != Instant())
      longest_gap_ = std::max(longest_gap_, status.at - moved_at() - 1s);
    moved_at_ = status.at;
    unfinished_.reset();
  }
  status_ = status;
}

void TallyLog::NoteUnfinished(std::vector<Collective> calls, Instant now) {
  for (Collective& call : calls) {
    for (const Collective& before : unfinished_.value_or(std::vector<Collective>())) {
      if (before.record == call.record) call.origin = before.origin;
    }
  }
  unfinished_ = std::move(calls);
  RememberWait(now);
}

void TallyLog::NoteOrigin(int64_t record, const std::vector<Frame>& frames) {
  if (!unfinished_) return;
  for (Collective& call : *unfinished_) {
    if (call.record == record && IsOfNccl(call.group)) call.origin = frames;
  }
}

void TallyLog::NoteTiming(const TimeSpent& timing) {
  timings_.insert(timings_.begin(), timing.ShareOf(timing.waited));
  timings_.resize(std::min(timings_.size(), kMostTimings));
}

CollectiveState TallyLog::StateAt(Instant now) const {
  const bool is_silent = now - latest_.at > kSilence;
  CollectiveState state{latest_.counts,
                        {},
                        std::max(now - moved_at(), Duration()),
                        latest_.blocked_for + (is_silent ? now - latest_.at : 0s),
                        status_.gpu_busy_for,
                        status_.is_timed,
                        latest_.is_last,
                        is_silent};
  for (Collective call : unfinished_.value_or(std::vector<Collective>())) {
    // The recorder knows a group by its name alone, and remembers those that are gone.
    const auto count = std::ranges::find_if(
        state.counts, [&](const GroupCount& one) { return one.group.starts_with(call.group); });
    if (count == state.counts.end()) continue;
    call.group = count->group;
    state.calls.push_back(std::move(call));
  }
  if (state.calls.empty() && latest_.call && !is_silent) state.calls = {*latest_.call};
  // Reading the entries has to wait for a call of the job's to CUDA.
  if (state.calls.empty() && !unfinished_ && status_.has_unfinished &&
      state.still_for > 2 * kSilence && !state.counts.empty())
    state.calls = {{.group = state.counts[0].group}};
  return state;
}

// After a timeout the rank runs on, and an exit handler may wait once more, but for less long.
void TallyLog::RememberWait(Instant now) {
  const CollectiveState state = StateAt(now);
  if (state.calls.empty() && !state.is_blocked()) return;
  const CollectiveState before = last_wait_.value_or(PastWait()).state;
  if ((state.still_for >= before.still_for && state.is_blocked() >= before.is_blocked()) ||
      EnteredSince(state.counts, before.counts) > 1)
    last_wait_ = {now, state, latest_.stack};
}

void TallyLog::NoteResumed() {
  timings_.clear();
  was_paused_ = true;
  recent_.clear();
}

TimeSpent TallyLog::Lately() const {
  TimeSpent spent;
  for (auto tally = recent_.begin(); tally != recent_.end() && spent.lasted < kSlice; ++tally)
    spent.Add(tally->spent);
  return spent;
}

// A longer pause is a save or an evaluation.
Duration TallyLog::LongestStep() const {
  std::vector<Duration> gaps;
  for (const Tally& tally : recent_) {
    if (tally.spent.collectives > 0) gaps.push_back(tally.gap);
  }
  std::ranges::sort(gaps);
  return std::max<Duration>(3 * (gaps.empty() ? longest_gap_ : gaps[gaps.size() / 2]), 1500ms);
}

std::vector<TimeSpent> TallyLog::Slices() const {
  std::vector<TimeSpent> slices;
  TimeSpent slice;
  // A pause counts against a rank only as far as that waits for its loader.
  const Duration longest_step = LongestStep();
  Instant pause_began_at = Instant::max();
  for (const Tally& tally : recent_) {
    if (tally.still_for > longest_step)
      pause_began_at = std::min(pause_began_at, tally.at - tally.still_for);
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
