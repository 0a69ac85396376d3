#include "base/result.h"
#include "base/text.h"
#include "host/gpu/nvml_abi.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

std::string WhyThrottled(int64_t reasons) {
  std::vector<std::string> names;
  if ((reasons & nvml::kThrottledByHeat) != 0) names.emplace_back("heat");
  if ((reasons & nvml::kThrottledByPower) != 0) names.emplace_back("its power limit");
  return names.empty() ? "its hardware" : Join(names, " and ");
}

std::vector<Detail> WhyGpu(const Straggler& straggler) {
  const std::optional<GpuClock>& clock = straggler.clock;
  const std::string gpu = clock ? fmt::format("GPU {}", clock->gpu) : "its GPU";
  const bool is_throttled = clock && clock->throttle_reasons != 0;
  std::vector<Detail> lines = {
      {"why", gpu + (!straggler.is_timed
                         ? " is throttled; TORCH_NCCL_ENABLE_TIMING=1 would measure what that costs"
                         : " comes last to the collectives, though its host keeps it fed: it is "
                           "slower than the others, or has more to do")}};
  if (clock && clock->mhz > 0) {
    lines.push_back(
        {"clock",
         fmt::format(
             "the driver says that it runs at {} MHz, against {} on a usual rank, and is {}",
             WithCommas(clock->mhz), WithCommas(straggler.usual_clock.mhz),
             is_throttled ? "throttled by " + WhyThrottled(clock->throttle_reasons)
                          : "not throttled")});
  }
  lines.push_back({"try", is_throttled ? "see nvidia-smi -q -d PERFORMANCE on that node"
                                       : "see whether its batches or its part of the model are "
                                         "larger, and what else uses that GPU"});
  return lines;
}

std::vector<Detail> Why(const Straggler& straggler) {
  using enum Straggler::Reason;
  const std::string shares =
      fmt::format("{} of the time, against {} on a usual rank", FormatPercent(straggler.share),
                  FormatPercent(straggler.usual_share));
  const LineTime& line = straggler.line;
  switch (straggler.reason) {
    case kLoader:
      return {{"why", "it waits for its loader " + shares},
              {"try",
               "more loader workers; rankrun profile tells whether its loader is slower than the "
               "others', or only behind"}};
    case kCores:
      return {{"why", "it has too few cores: it is ready to run and has none " + shares},
              {"try", "see what else runs on its cores, and which cores it may use"}};
    case kGpu:
      return WhyGpu(straggler);
    case kOwnCode:
      return {{"why", fmt::format("it is in its own code at {} {}",
                                  FormatPlace(line.file, line.line), shares)}};
    case kUnknown:
      return {{"why", "the time goes to its own code, and to no one line of it"}};
  }
  return {};
}

}  // namespace

void Word(const Straggler& fact, Account& account) {
  account.what = "slows the job";
  account.Add("cost", fmt::format("the other ranks waited for it {}{} of the last {}",
                                  fact.reason == Straggler::Reason::kGpu ? "up to " : "",
                                  FormatPercent(fact.cost), FormatDuration(fact.over)));
  if (fact.ranks.size() > 1)
    account.Add("node", fmt::format("{}{} on {} are slow", fact.is_whole_host ? "all of " : "",
                                    RanksNamed(fact.ranks, 6), fact.id.host));
  std::ranges::move(Why(fact), std::back_inserter(account.details));
}

}  // namespace rankrun
