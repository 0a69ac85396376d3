#include "supervisor/policy/memory_story.h"

#include <algorithm>

#include "base/exit_codes.h"
#include "base/text.h"

namespace rankrun {
namespace {

struct Kind {
  const char* place;
  const char* remedy;
};

constexpr Kind kOwnHeap{"in the rank's own heap",
                        "look for what is kept from step to step, such as a loss without .item()"};
constexpr Kind kHelperHeap{"in the heaps of its loaders or other helpers",
                           "look for a cache in the Dataset, or turn persistent_workers off"};
constexpr Kind kCopied{"in pages that loaders copy from the parent after fork (copy-on-write)",
                       "keep the dataset's index in arrays, not Python lists or dicts"};
constexpr Kind kShared{"in shared memory",
                       "clone() what you keep of a loader's batches, and unlink finished segments"};
constexpr Kind kGpu{"in GPU memory",
                    "look for tensors that are kept with their graph; use .detach() or .item()"};

const Kind& LargestKind(Resource resource, const Usage& parts) {
  if (resource == Resource::kVram) return kGpu;
  const Bytes most = std::max({parts.own, parts.helpers, parts.copied, parts.shared});
  if (most == parts.own) return kOwnHeap;
  return most == parts.copied ? kCopied : most == parts.shared ? kShared : kHelperHeap;
}

std::string FormatRate(double bytes_per_second) {
  const bool fast = bytes_per_second >= 8.0 * kMiB;
  return fmt::format("+{}/{}", FormatSize(static_cast<Bytes>(bytes_per_second * (fast ? 1 : 3600))),
                     fast ? "s" : "h");
}

std::string Where(const Usage& usage) {
  std::vector<std::string> parts;
  if (usage.helper_count > 0) {
    parts.push_back(fmt::format("{} hold{} {}", Counted(usage.helper_count, "helper process"),
                                usage.helper_count == 1 ? "s" : "",
                                FormatSize(usage.helpers + usage.copied)));
    if (usage.copied > usage.total() / 20) {
      parts.back() += fmt::format(" ({} copied after fork)", FormatSize(usage.copied));
    }
  }
  parts.push_back("the rank itself holds " + FormatSize(usage.own));
  if (usage.shared >= kMiB) parts.push_back(FormatSize(usage.shared) + " is shared memory");
  return Join(parts, "; ");
}

const char* FlagOf(Resource resource) {
  return resource == Resource::kRam ? "--max-rss" : "--max-vram";
}

const char* NounOf(Resource resource) {
  return resource == Resource::kRam ? "memory" : "GPU memory";
}

}  // namespace

std::string BudgetName(Resource resource, Bytes budget) {
  return fmt::format("its budget of {} ({})", FormatSize(budget), FlagOf(resource));
}

std::vector<Detail> Diagnose(const MemoryScene& scene) {
  std::vector<Detail> details = {{"where", scene.where.empty() ? Where(scene.usage) : scene.where}};
  const bool grows = scene.trend && scene.trend->growth.total() > scene.usage.total() / 100;
  const Kind& kind = LargestKind(scene.resource, grows ? scene.trend->growth : scene.usage);
  if (grows) {
    details.push_back(
        {"trend", fmt::format("{}, {}", FormatRate(scene.trend->bytes_per_second), kind.place)});
    details.push_back(
        {"try", std::string(kind.remedy) + (scene.recycles ? "" : ", or add --recycle-at 90%")});
  } else if (&kind == &kOwnHeap || &kind == &kGpu) {
    details.push_back(
        {"try", "it came at one go: use a smaller batch or model, or allow more memory"});
  } else {
    details.push_back({"try", fmt::format("most is {}: {}", kind.place, kind.remedy)});
  }
  return details;
}

Event EventFor(Crossing crossing, const MemoryScene& scene, Bytes budget, bool enforced,
               bool steep) {
  const Bytes used = scene.usage.total();
  Cause cause{
      .kind = scene.resource == Resource::kRam ? CauseKind::kRssBudget : CauseKind::kVramBudget,
      .exit_code = kExitOutOfMemory,
      .local_rank = scene.rank,
      .what = fmt::format("reached {}% of its {} budget", 100 * used / std::max<Bytes>(budget, 1),
                          NounOf(scene.resource)),
      .details = Diagnose(scene)};
  cause.details.insert(cause.details.begin(),
                       {"using", fmt::format("{} of {} ({})", FormatSize(used), FormatSize(budget),
                                             FlagOf(scene.resource))});
  if (crossing == Crossing::kRecycle) return event::RecycleRequested{std::move(cause), steep};
  if (crossing == Crossing::kWarning) {
    cause.what = "has " + cause.what;
    return event::Noticed{std::move(cause)};
  }
  cause.what = fmt::format("went over its {} budget", NounOf(scene.resource));
  if (enforced) return event::Condemned{std::move(cause)};
  cause.details.push_back({"action", "none (--on-budget warn)"});
  return event::Noticed{std::move(cause)};
}

event::Noticed LeakNotice(MemoryScene scene, const Leak& leak, const std::string& limit) {
  if (!scene.trend) scene.trend = leak.trend;
  Cause cause{.local_rank = scene.rank,
              .what = fmt::format("seems to be leaking {}", NounOf(scene.resource)),
              .details = Diagnose(scene)};
  cause.details.insert(cause.details.begin(),
                       {"forecast", fmt::format("at this rate it reaches {} in about {}", limit,
                                                FormatDuration(leak.time_to_limit))});
  const auto growth =
      static_cast<Bytes>(leak.trend.bytes_per_second * ToSeconds(leak.time_to_limit));
  return {std::move(cause), LeakForecast{scene.resource == Resource::kVram,
                                         scene.usage.total() + growth, leak.time_to_limit}};
}

}  // namespace rankrun
