#include "host/ipc/inode_set.h"

#include <iterator>

namespace rankrun {

void InodeSet::Add(uint64_t inode) {
  if (Has(inode)) return;
  auto range = last_by_first_.upper_bound(inode);
  uint64_t last = inode;
  if (range != last_by_first_.end() && range->first == inode + 1) {
    last = range->second;
    range = last_by_first_.erase(range);
  }
  if (range != last_by_first_.begin() && std::prev(range)->second + 1 == inode) {
    std::prev(range)->second = last;
  } else {
    last_by_first_.emplace_hint(range, inode, last);
  }
  if (last_by_first_.size() > kMostRanges) last_by_first_.erase(last_by_first_.begin());
}

bool InodeSet::Has(uint64_t inode) const {
  const auto after = last_by_first_.upper_bound(inode);
  return after != last_by_first_.begin() && std::prev(after)->second >= inode;
}

}  // namespace rankrun
