#include "launcher/commands/past/growth.h"

#include <algorithm>
#include <span>

namespace rankrun {
namespace {

using SampleSpan = std::span<const RankCurve::Sample>;

// The first third may be a warm-up, and it must grow through both of the others.
std::optional<Growth> GrowthInAttempt(SampleSpan samples, Bytes MemoryPoint::*part) {
  const size_t third = samples.size() / 3;
  if (third < 3) return std::nullopt;
  const auto size = [&](const RankCurve::Sample& sample) { return sample.point.*part; };
  const auto& early = samples.last(samples.size() * 2 / 3).front();
  const auto& middle = samples.last(third + 1).front();
  // The last samples may be of its exit.
  const auto late = std::ranges::max(samples.last(third), {}, size);
  const Bytes whole = part == &MemoryPoint::vram ? late.point.vram : late.point.ram();
  const Bytes noticeable = std::max(8 * kMiB, whole / 40);
  if (size(middle) - size(early) < noticeable || size(late) - size(middle) < noticeable / 2) {
    return std::nullopt;
  }
  return Growth{.bytes = size(late) - size(early), .seconds = late.time - early.time};
}

SampleSpan WithoutStartup(SampleSpan samples, const RecordedRun& run) {
  const auto began = run.steps_began.find(samples[0].attempt);
  const double time = began == run.steps_began.end() ? 0 : began->second;
  return {std::ranges::lower_bound(samples, time, {}, &RankCurve::Sample::time), samples.end()};
}

}  // namespace

std::optional<Growth> FindGrowth(const RecordedRun& run, Bytes MemoryPoint::*part) {
  Growth most;
  for (const auto& [rank, curve] : run.ranks) {
    bool grew = false;
    for (SampleSpan rest = curve.samples; !rest.empty();) {
      const auto end = std::ranges::find_if(
          rest, [&](const RankCurve::Sample& sample) { return sample.attempt != rest[0].attempt; });
      const std::optional<Growth> growth =
          GrowthInAttempt(WithoutStartup(rest.first(end - rest.begin()), run), part);
      rest = rest.last(rest.end() - end);
      grew |= growth.has_value();
      if (growth && growth->bytes > most.bytes)
        most = {most.ranks, rank, growth->bytes, growth->seconds};
    }
    most.ranks += grew ? 1 : 0;
  }
  return most.ranks > 0 ? std::optional(most) : std::nullopt;
}

}  // namespace rankrun
