#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "base/console.h"

namespace rankrun {

// Gives out once a line that several ranks write, and keeps the order of each rank's lines. Pure.
class LineMerger {
 public:
  // A line waits only this long for a second writer.
  static constexpr Duration kMoment = 300ms;
  // One that has had two waits this long for each next.
  static constexpr Duration kPatience = 2s;

  struct Line {
    Stream stream = Stream::kStdout;
    std::string text;
    std::set<int> ranks;
  };

  // `writers` is the number of ranks whose stream comes here.
  explicit LineMerger(PerStream<size_t> writers) : writers_(writers) {}

  void Add(int rank, Stream stream, std::string_view text, Instant now);
  // Releases all that the rank has written, so that something else of its can follow.
  void Release(int rank);
  // Those that are due by then, in order.
  std::vector<Line> Take(Instant now);
  Instant next_at() const { return held_.empty() ? Instant::max() : held_.begin()->first; }

 private:
  struct Held;
  using Key = std::pair<Stream, std::string>;
  using Handle = std::shared_ptr<Held>;
  struct Held {
    Key key;
    std::set<int> ranks;
    std::multimap<Instant, Handle>::iterator place;
    std::set<const Held*> followers;  // the next line of each of its ranks
  };

  Handle CopyWithout(int rank, const Key& key) const;
  // Whether it must come before a line that this rank has already written.
  bool Precedes(const Handle& line, int rank) const;
  void Release(const Handle& line);

  PerStream<size_t> writers_;
  std::multimap<Instant, Handle> held_;       // by when each is due
  std::map<Key, std::deque<Handle>> copies_;  // oldest first
  std::map<int, std::deque<Handle>> by_rank_;
  // Lines that went out before some ranks had written them, oldest first.
  std::deque<std::pair<size_t, std::set<int>>> partial_;
  size_t held_bytes_ = 0;
  std::vector<Line> released_;
};

}  // namespace rankrun
