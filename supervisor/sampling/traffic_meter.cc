#include "supervisor/sampling/traffic_meter.h"

#include <algorithm>
#include <utility>

namespace rankrun {
namespace {

constexpr size_t kMostLinks = 64;

int64_t LinkOf(const TcpConnection& connection) {
  const auto [low, high] = std::minmax(connection.local_port, connection.remote_port);
  return int64_t{low} << 16 | high;
}

}  // namespace

TrafficMeter::Traffic TrafficMeter::Look(const std::vector<Process>& tree,
                                         const std::map<uint64_t, TcpConnection>& all,
                                         uint16_t store_port, Duration longest_gap) {
  const Instant now = Clock::now();
  const Duration gap = now - std::exchange(looked_at_, now);
  std::map<uint64_t, Bytes> before = std::exchange(totals_, {});
  std::vector<int64_t> links;
  Bytes moved = 0;
  for (const Process& process : tree) {
    for (const uint64_t inode : SocketsOf(process.id.pid)) {
      const auto found = all.find(inode);
      if (found == all.end()) continue;
      const TcpConnection& connection = found->second;
      if (connection.remote_port == store_port ||
          !totals_.emplace(inode, connection.transferred).second)
        continue;
      if (gap > longest_gap || connection.transferred == before[inode]) continue;
      moved += connection.transferred - before[inode];
      links.push_back(LinkOf(connection));
    }
  }
  std::ranges::sort(links);
  links.resize(std::min(links.size(), kMostLinks));
  return {moved, gap, links};
}

}  // namespace rankrun
