#include "supervisor/diagnose/progress/helper_work.h"

namespace rankrun {

namespace {

// A logger writes less than this in such a time.
constexpr Bytes kLeastMoved = 64 * kKiB;
constexpr Duration kWindow = 5s;
// Reads count for so much less, since a monitor keeps reading /proc.
constexpr int kReadsPerMoved = 32;
// A busy logger never ends, so a helper has this long, and another second for each MiB.
constexpr Duration kAllowance = 10min;
// As when an upload waits for its server to join the parts.
constexpr Duration kLongestPause = 25s;

}  // namespace

void HelperWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  if (!node.attempt.is_lingering) return;
  if (!inspect_at_) inspect_at_ = now + 50ms;
  if (node.Inspected().processes && inspect_at_ == Instant::max()) {
    inspect_at_ = now + period_;
    if (std::vector<std::string> names = AtWork(node, now); !names.empty())
      step.findings.emplace_back(event::HelpersAtWork{std::move(names)});
  }
  if (!step.Reached(*inspect_at_, now)) return;
  inspect_at_ = Instant::max();
  step.requests.emplace_back(Inspection{.processes = true});
}

std::vector<std::string> HelperWatch::AtWork(const NodeSnapshot& node, Instant now) {
  const bool is_first = !began_at_;
  const Instant began_at = *(began_at_ = began_at_.value_or(now));
  const std::map<pid_t, Helper> before = std::exchange(helpers_, {});
  std::vector<std::string> at_work;
  for (const Rank& tree : node.trees()) {
    for (const ProcessSample& sample : tree.processes) {
      Bytes moved = sample.moved + sample.read / kReadsPerMoved;
      const Bytes earlier = is_first ? moved : 0;
      Helper& helper = helpers_[sample.pid] =
          before.contains(sample.pid) ? before.at(sample.pid) : Helper{earlier, earlier, now};
      moved += helper.sent += is_first ? 0 : sample.sent;
      const bool has_moved = moved - helper.marked >= kLeastMoved;
      // fsync, and close on a network's disk, move no counter.
      if (has_moved || (sample.state == 'D' && sample.moved + helper.sent >= kMiB))
        helper.worked_at = now;
      if (has_moved || now - helper.marked_at > kWindow) {
        helper.marked = moved;
        helper.marked_at = now;
      }
      if (helper.worked_at && now - *helper.worked_at <= kLongestPause &&
          now - began_at < kAllowance + 1s * ((moved - helper.first) / kMiB))
        at_work.push_back(sample.description);
    }
  }
  return at_work;
}

}  // namespace rankrun
