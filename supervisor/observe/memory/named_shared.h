#pragma once

#include <deque>
#include <map>

#include "host/ipc/journal.h"

namespace rankrun {

// The size of the segments that each rank has made. One counts in full for its maker, mapped or
// not, and for no other. There may be 100,000, so they are measured a few at a time.
class NamedShared {
 public:
  void Add(const OwnedObjects& objects);
  // Says that any of them may have changed.
  void Doubt() { unchecked_ = segments_.size(); }
  // Measures those in doubt, new ones first, until the time is up.
  void Measure(Duration most);

  // How much of the growth of the machine's shared memory may be in segments not yet measured.
  Bytes Unmeasured(Bytes machine_shared);

  bool is_fresh() const { return unchecked_ == 0; }
  Bytes Of(int rank) const { return totals_.contains(rank) ? totals_.at(rank) : 0; }

 private:
  struct Segment {
    int rank = 0;
    Bytes size = 0;
  };
  using Segments = std::map<IpcObject, Segment>;

  // Returns the next, and forgets one that has gone.
  Segments::iterator Measure(Segments::iterator segment);

  Segments segments_;
  Segments::iterator next_ = segments_.end();
  size_t unchecked_ = 0;
  Bytes least_elsewhere_ = 0;     // of the machine's shared memory, since all were fresh
  std::deque<IpcObject> recent_;  // the likeliest to grow
  std::optional<std::map<int, Bytes>> sysv_sizes_;  // for one call
  std::map<int, Bytes> totals_;
};

}  // namespace rankrun
