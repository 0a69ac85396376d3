#include "supervisor/diagnose/progress/bottleneck.h"

#include <functional>
#include <span>

namespace rankrun {

namespace {

using Profiles = std::span<const RankProfile>;

constexpr double kTellingLoss = 1.0 / 3;
constexpr double kTellingWait = 0.2;  // for one rank
constexpr double kNoiseOfShares = 0.08;

Duration TimeOf(const std::vector<LineUse>& lines) {
  Duration time{};
  for (const LineUse& line : lines) time += line.time;
  return time;
}

// A GPU that waits in a collective has work too. All take equally long over a step, so what one has
// beyond the least busy is such a wait, and so is what it is known to lose to a slow GPU.
void MoveGpuWaitsToPeers(Profiles profiles, std::map<int, Shares>& ranks) {
  using enum Occupation;
  double least = 1;
  for (const RankProfile& one : profiles)
    least = one.on_gpu ? std::min(least, ranks[one.id.rank][kGpu]) : least;
  const double delay =
      std::ranges::max_element(profiles, {}, &RankProfile::delay_share)->delay_share;
  const bool are_level = std::ranges::all_of(
      ranks, [&](const auto& one) { return one.second[kGpu] - least < kNoiseOfShares; });
  for (const RankProfile& one : profiles) {
    Shares& shares = ranks[one.id.rank];
    const double wait = are_level ? delay - one.delay_share : shares[kGpu] - least;
    if (wait < kNoiseOfShares) continue;
    shares[kPeers] += std::min(wait, shares[kGpu]);
    shares[kGpu] -= std::min(wait, shares[kGpu]);
  }
}

// Each as a share of all that `counts`.
std::vector<LineShare> BusiestOf(Profiles profiles, std::vector<LineUse> RankProfile::*lines,
                                 const std::function<bool(const LineUse&)>& counts) {
  std::map<Frame, std::pair<Duration, Duration>> times;
  Duration whole{};
  for (const RankProfile& profile : profiles) {
    for (const LineUse& line : profile.*lines) {
      if (!counts(line)) continue;
      whole += line.time;
      times[line.frame].first += line.time;
      times[line.frame].second += line.ready;
    }
  }
  std::vector<LineShare> shares;
  for (const auto& [frame, time] : times) {
    if (!frame.file.empty() && time.first > 0s)
      shares.push_back(
          {frame, ToSeconds(time.first) / ToSeconds(whole), 2 * time.second < time.first});
  }
  std::ranges::stable_sort(shares, std::greater(), &LineShare::share);
  return shares;
}

bool AnyLine(const LineUse& /*line*/) { return true; }

Occupation LargestLoss(const Shares& shares) {
  using enum Occupation;
  return std::ranges::max(std::array{kLoader, kPython, kSaving, kPeers}, {},
                          [&](Occupation one) { return shares[one]; });
}

// The ranks that the others wait for, unless all lose more to something else.
std::optional<Bottleneck> FindLaggards(const std::map<int, Shares>& ranks) {
  using enum Occupation;
  std::vector<Shares> by_wait;
  by_wait.reserve(ranks.size());
  for (const auto& [rank, shares] : ranks) by_wait.push_back(shares);
  std::ranges::stable_sort(by_wait, {}, [](const Shares& one) { return one[kPeers]; });
  const Shares& late = by_wait.front();
  const Shares& usual = by_wait[by_wait.size() / 2];
  const double wait = usual[kPeers] - late[kPeers];
  if (wait < std::max({kTellingWait, usual[kLoader], usual[kPython], usual[kSaving], late[kPeers]}))
    return std::nullopt;
  const Occupation reason =
      std::ranges::max(kOccupations, {}, [&](Occupation one) { return late[one] - usual[one]; });
  Bottleneck found{.occupation = reason, .share = late[reason], .others_wait = usual[kPeers]};
  for (const auto& [rank, shares] : ranks) {
    if (shares[kPeers] < late[kPeers] + wait / 3) found.ranks.insert(rank);
  }
  return found;
}

// Of loaders that are equally slow, the one that began last is always the one that is waited for.
bool AreLoadersAlike(Profiles profiles) {
  const auto work = [](const RankProfile& one) {
    return ToSeconds(TimeOf(one.batch_lines)) / ToSeconds(one.lasted);
  };
  const auto [least, most] = std::ranges::minmax_element(profiles, {}, work);
  return work(*least) > 0.8 * work(*most);
}

Bottleneck FindCommon(const Breakdown& all) {
  const Occupation work = all.on_gpu ? Occupation::kGpu : Occupation::kCompute;
  const Occupation loss = LargestLoss(all.mean);
  const Occupation most = all.mean[loss] >= std::min(kTellingLoss, all.mean[work]) ? loss : work;
  return {.occupation = most, .share = all.mean[most]};
}

Bottleneck::Loading WhyLoading(Profiles profiles, double share) {
  using enum Bottleneck::Loading;
  double waited = 0;
  double worked = 0;
  int workers = 0;
  int new_workers = 0;
  for (const RankProfile& one : profiles) {
    waited += share * ToSeconds(one.lasted);
    worked += ToSeconds(TimeOf(one.batch_lines));
    workers += one.workers;
    new_workers += one.new_workers;
  }
  if (workers + new_workers == 0) return kInRank;
  // If making batches is what takes the time, some worker is at it while the rank waits.
  return worked >= waited / 2 ? kWorkersAreBusy : new_workers > 0 ? kWorkersStart : kWorkersAreIdle;
}

void AddEvidence(Profiles profiles, Bottleneck& found) {
  using enum Occupation;
  std::vector<LineShare> lines = BusiestOf(profiles, &RankProfile::lines, [&](const LineUse& line) {
    return line.occupation == found.occupation;
  });
  if (found.occupation == kLoader) {
    found.loading = WhyLoading(profiles, found.share);
    lines = BusiestOf(profiles, &RankProfile::batch_lines, AnyLine);
    if (found.loading > Bottleneck::Loading::kWorkersAreBusy) lines.clear();
  }
  if (!lines.empty() && found.occupation != kGpu) found.line = lines.front();
  found.cores = profiles.front().cores;
  found.in_collectives = profiles.front().in_collectives;
}

}  // namespace

Breakdown BreakDown(const std::vector<RankProfile>& profiles) {
  using enum Occupation;
  Breakdown all;
  const auto count = static_cast<double>(profiles.size());
  for (const RankProfile& one : profiles) {
    Shares& shares = all.ranks[one.id.rank];
    const double lasted = ToSeconds(one.lasted);
    for (const LineUse& line : one.lines) {
      if (line.occupation <= kSaving) shares[line.occupation] += ToSeconds(line.time) / lasted;
    }
    all.on_gpu |= one.on_gpu;
    if (const Duration stepping = one.last_step.at - one.first_step.at; stepping > 0s)
      all.steps_per_second =
          static_cast<double>(one.last_step.steps - one.first_step.steps) / ToSeconds(stepping);
    all.queued += std::min(ToSeconds(one.queued) / lasted, 1 - shares[kGpu]) / count;
  }
  MoveGpuWaitsToPeers(profiles, all.ranks);
  for (const auto& [rank, shares] : all.ranks) {
    for (const Occupation one : kOccupations) all.mean[one] += shares[one] / count;
  }
  all.lines = BusiestOf(profiles, &RankProfile::lines, AnyLine);
  all.batch_lines = BusiestOf(profiles, &RankProfile::batch_lines, AnyLine);

  Bottleneck& found = all.bottleneck = FindLaggards(all.ranks).value_or(FindCommon(all));
  if (found.occupation == kLoader && AreLoadersAlike(profiles)) found.ranks.clear();
  std::vector<RankProfile> culprits;
  std::ranges::copy_if(profiles, std::back_inserter(culprits), [&](const RankProfile& one) {
    return found.ranks.empty() || found.ranks.contains(one.id.rank);
  });
  AddEvidence(culprits, found);
  // A lack of cores slows whatever a rank does, but does not explain one line that takes the most.
  const bool is_spread = found.occupation == kCompute || found.occupation == kPeers ||
                         (found.occupation == kPython && (!found.line || found.line->share < 0.5));
  found.lacks_cores = is_spread && all.queued >= kTellingLoss;
  return all;
}

}  // namespace rankrun
