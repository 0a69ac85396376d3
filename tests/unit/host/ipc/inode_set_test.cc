#include "host/ipc/inode_set.h"

#include <gmock/gmock.h>

#include <set>

namespace rankrun {
namespace {

TEST(InodeSet, HoldsWhatWasAddedInAnyOrder) {
  InodeSet set;
  std::set<uint64_t> plain;
  for (uint64_t step = 0; step < 300; ++step) {
    set.Add(*plain.insert(step * step % 211).first);
    for (uint64_t inode = 0; inode < 212; ++inode) ASSERT_EQ(set.Has(inode), plain.contains(inode));
  }
}

}  // namespace
}  // namespace rankrun
