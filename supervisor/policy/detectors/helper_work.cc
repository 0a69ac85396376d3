#include "supervisor/policy/detectors/helper_work.h"

#include <utility>

namespace rankrun {

std::vector<std::string> HelperWork::Observe(const std::vector<HelperSample>& helpers,
                                             Instant now) {
  const bool is_first = !began_at_;
  const Instant began_at = *(began_at_ = began_at_.value_or(now));
  const std::map<pid_t, Helper> before = std::exchange(helpers_, {});
  std::vector<std::string> at_work;
  for (const HelperSample& sample : helpers) {
    const Bytes moved = sample.moved + sample.read / kReadsPerMoved;
    const Bytes earlier = is_first ? moved : 0;
    Helper& helper = helpers_[sample.pid] =
        before.contains(sample.pid) ? before.at(sample.pid) : Helper{earlier, earlier, now};
    const bool has_moved = moved - helper.marked >= kLeast;
    // fsync, and close on a network's disk, move no counter.
    if (has_moved || (sample.is_in_kernel && sample.moved >= kMiB)) helper.worked_at = now;
    if (has_moved || now - helper.marked_at > kWindow) {
      helper.marked = moved;
      helper.marked_at = now;
    }
    if (helper.worked_at && now - *helper.worked_at <= kLongestPause &&
        now - began_at < kAllowance + 1s * ((moved - helper.first) / kMiB))
      at_work.push_back(sample.name);
  }
  return at_work;
}

}  // namespace rankrun
