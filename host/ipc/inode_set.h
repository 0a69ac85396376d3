#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace rankrun {

// Inode numbers as ranges, which are few since tmpfs counts up. Past a limit it forgets the lowest.
class InodeSet {
 public:
  static constexpr size_t kMostRanges = 65536;

  void Add(uint64_t inode);
  bool Has(uint64_t inode) const;
  bool empty() const { return last_by_first_.empty(); }

 private:
  std::map<uint64_t, uint64_t> last_by_first_;
};

}  // namespace rankrun
