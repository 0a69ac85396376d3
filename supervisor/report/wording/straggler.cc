#include "base/result.h"
#include "base/text.h"
#include "host/gpu/nvml_abi.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

std::string Percent(double share) { return fmt::format("{:.0f}%", 100 * share); }

std::string WhyThrottled(int64_t reasons) {
  std::vector<std::string> names;
  if ((reasons & nvml::kThrottledByHeat) != 0) names.emplace_back("heat");
  if ((reasons & nvml::kThrottledByPower) != 0) names.emplace_back("its power limit");
  return names.empty() ? "its hardware" : Join(names, " and ");
}

std::vector<Detail> Why(const Straggler& straggler) {
  using enum Straggler::Reason;
  const std::string shares = fmt::format("{} of the time, against {} on a usual rank",
                                         Percent(straggler.share), Percent(straggler.usual_share));
  const LineTime& line = straggler.line;
  const std::string in_own_code =
      fmt::format("it is in its own code at {} {}", FormatPlace(line.file, line.line), shares);
  const std::string throttled =
      "the driver says that its GPU is throttled by " + WhyThrottled(straggler.throttle_reasons);
  const Detail advice{"try", "see nvidia-smi -q -d PERFORMANCE on that node"};
  switch (straggler.reason) {
    case kLoader:
      return {{"why", "it waits for its loader " + shares},
              {"try", "more loader workers, or see whether its data is larger or further away"}};
    case kCores:
      return {{"why", "it has too few cores: it is ready to run and has none " + shares},
              {"try", "see what else runs on its cores, and which cores it may use"}};
    case kThrottled:
      return {{"why", throttled}, advice};
    case kOwnCode:
      if (straggler.throttle_reasons == 0) return {{"why", in_own_code}};
      // That line may be where it waits for the GPU.
      return {{"why", in_own_code}, {"gpu", throttled}, advice};
    case kUnknown:
      return {{"why", "the time goes to its own code, and to no one line of it"}};
  }
  return {};
}

}  // namespace

void Word(const Straggler& fact, Account& account) {
  account.what = "slows the job";
  account.Add("cost", fmt::format("the other ranks waited for it {} of the last {}",
                                  Percent(fact.cost), FormatDuration(fact.over)));
  if (fact.ranks.size() > 1)
    account.Add("node", fmt::format("{}{} on {} are slow", fact.is_whole_host ? "all of " : "",
                                    RanksNamed(fact.ranks, 6), fact.id.host));
  std::ranges::move(Why(fact), std::back_inserter(account.details));
}

}  // namespace rankrun
