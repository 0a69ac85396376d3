#include "supervisor/logs/line_merger.h"

#include <algorithm>
#include <utility>

namespace rankrun {

namespace {

constexpr size_t kMostHeldLines = 4096;
constexpr size_t kMostHeldBytes = 4 * kMiB;
constexpr size_t kMostLinesSearched = 1024;
constexpr size_t kMostPartialLines = 64;

}  // namespace

LineMerger::Handle LineMerger::CopyWithout(int rank, const Key& key) const {
  const auto copies = copies_.find(key);
  if (copies == copies_.end()) return nullptr;
  const auto open = std::ranges::partition_point(
      copies->second, [&](const Handle& one) { return one->ranks.contains(rank); });
  return open == copies->second.end() ? nullptr : *open;
}

bool LineMerger::Precedes(const Handle& line, int rank) const {
  const auto own = by_rank_.find(rank);
  if (own == by_rank_.end() || own->second.empty() ||
      own->second.back()->followers.contains(line.get()))
    return false;
  std::set<const Held*> seen;
  for (std::vector<const Held*> ahead = {line.get()}; !ahead.empty();) {
    const Held* one = ahead.back();
    ahead.pop_back();
    if (one->ranks.contains(rank) || seen.size() > kMostLinesSearched) return true;
    for (const Held* next : one->followers) {
      if (seen.insert(next).second) ahead.push_back(next);
    }
  }
  return false;
}

void LineMerger::Add(int rank, Stream stream, std::string_view text, Instant now) {
  const Key key(stream, text);
  Handle line = CopyWithout(rank, key);
  // Two ranks have written two lines in opposite orders, and only one of those can be merged.
  while (line && Precedes(line, rank)) {
    Release(line);
    line = CopyWithout(rank, key);
  }
  if (line) {
    held_.erase(line->place);
  } else {
    line = copies_[key].emplace_back(std::make_shared<Held>(Held{key}));
    held_bytes_ += text.size();
  }
  line->ranks.insert(rank);
  if (!by_rank_[rank].empty()) by_rank_[rank].back()->followers.insert(line.get());
  by_rank_[rank].push_back(line);
  // Those that come too late for a line still share the next copy of it.
  const auto earlier = std::find_if(
      partial_.rbegin(), partial_.rend(),
      [hash = std::hash<std::string_view>()(text)](const auto& one) { return one.first == hash; });
  const size_t before =
      earlier != partial_.rend() && !earlier->second.contains(rank) ? earlier->second.size() : 0;
  const size_t writers = line->ranks.size() + before;
  line->place = held_.emplace(now + (writers >= writers_[stream] ? 0s
                                     : writers > 1               ? kPatience
                                                                 : kMoment),
                              line);
  while (held_.size() > kMostHeldLines || held_bytes_ > kMostHeldBytes)
    Release(Handle(held_.begin()->second));
}

void LineMerger::Release(int rank) {
  if (!by_rank_[rank].empty()) Release(Handle(by_rank_[rank].back()));
}

void LineMerger::Release(const Handle& line) {
  for (const int rank : line->ranks) {
    while (by_rank_[rank].front() != line) Release(Handle(by_rank_[rank].front()));
    by_rank_[rank].pop_front();
  }
  held_.erase(line->place);
  held_bytes_ -= line->key.second.size();
  std::deque<Handle>& copies = copies_[line->key];
  copies.erase(std::ranges::find(copies, line));
  if (copies.empty()) copies_.erase(line->key);
  if (line->ranks.size() < writers_[line->key.first])
    partial_.emplace_back(std::hash<std::string_view>()(line->key.second), line->ranks);
  if (partial_.size() > kMostPartialLines) partial_.pop_front();
  released_.push_back({line->key.first, line->key.second, line->ranks});
}

std::vector<LineMerger::Line> LineMerger::Take(Instant now) {
  while (!held_.empty() && held_.begin()->first <= now) Release(Handle(held_.begin()->second));
  return std::exchange(released_, {});
}

}  // namespace rankrun
