#include "supervisor/report/memory_diagnosis.h"

#include <algorithm>

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/report/growth_diagnosis.h"

namespace rankrun {
namespace {

struct Kind {
  const char* place;
  const char* remedy;
};

constexpr Kind kOwnHeap{"in the rank's own heap", "look for what is kept from step to step"};
constexpr Kind kHelperHeap{"in the heaps of its loaders or other helpers",
                           "look for what those processes keep, such as a cache in the Dataset"};
constexpr Kind kCopied{"in pages that loaders copy from the parent after fork (copy-on-write)",
                       "keep the dataset's index in arrays, not Python lists or dicts"};
constexpr Kind kShared{"in shared memory",
                       "clone() what you keep of a loader's batches, and unlink finished segments"};
constexpr Kind kGpu{"in GPU memory", "look for tensors that are kept from step to step"};

const Kind& LargestKind(Resource resource, const Usage& parts) {
  if (resource == Resource::kVram) return kGpu;
  const Bytes most = std::max({parts.own, parts.helpers, parts.copied, parts.shared});
  if (most == parts.own) return kOwnHeap;
  return most == parts.copied ? kCopied : most == parts.shared ? kShared : kHelperHeap;
}

std::string Where(const MemorySnapshot& snapshot) {
  const Usage& usage = snapshot.usage;
  std::vector<std::string> parts;
  if (snapshot.resource == Resource::kVram) {
    for (const auto& [gpu, bytes] : snapshot.by_gpu)
      parts.push_back(fmt::format("{} on GPU {}", FormatSize(bytes), gpu));
    return parts.empty()
               ? FormatSize(usage.own) + " on the GPU, which takes it from the machine's memory"
               : Join(parts, "; ");
  }
  if (usage.helper_count > 0 && usage.helpers + usage.copied > 0) {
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

std::string BudgetName(Resource resource, Bytes budget) {
  return fmt::format("its budget of {} ({})", FormatSize(budget), FlagOf(resource));
}

bool RenewingHelps(const Kind& kind, const MemorySnapshot& snapshot) {
  return (&kind == &kHelperHeap || &kind == &kCopied) && snapshot.has_renewable_loaders;
}

// Those that would carry a leak of this kind to its end.
std::string FlagsFor(const Kind& kind, const MemorySnapshot& snapshot) {
  if (RenewingHelps(kind, snapshot))
    return snapshot.renews ? "" : "; or add --renew-loaders-at 80% to finish as it is";
  if (snapshot.recycles) return "";
  return fmt::format("; or add {}--recycle-at 90%{} to restart from its own saves",
                     snapshot.has_budget ? "" : FlagOf(snapshot.resource) + std::string(" 90% "),
                     snapshot.watches_saves ? "" : " --checkpoint-dir DIR");
}

// The trend may reach back into the rank's start-up, and the agents' evidence does not.
const Kind& KindThatGrows(const MemorySnapshot& snapshot) {
  const Kind& kind =
      LargestKind(snapshot.resource, snapshot.trend ? snapshot.trend->growth : snapshot.usage);
  const std::optional<GrowthCause>& cause = snapshot.grows;
  if (&kind != &kOwnHeap || !cause || cause->growers.empty() || cause->growers[0].workers == 0)
    return kind;
  return cause->kind == GrowthCause::Kind::kCopiedAfterFork ? kCopied : kHelperHeap;
}

// Adds the `where`, `trend`, `grows` and `try` lines.
std::vector<Detail> Diagnosed(std::vector<Detail> details, const MemorySnapshot& snapshot) {
  details.push_back({"where", Where(snapshot)});
  const std::optional<Trend>& trend = snapshot.trend;
  const Kind& kind = KindThatGrows(snapshot);
  if (trend) {
    details.push_back(
        {"trend", fmt::format("{}, {}", FormatRate(trend->bytes_per_second), kind.place)});
    if (snapshot.grows) details.push_back({"grows", Describe(*snapshot.grows, snapshot.resource)});
    const std::string remedy = snapshot.grows ? RemedyFor(*snapshot.grows, snapshot) : kind.remedy;
    details.push_back({"try", remedy + FlagsFor(kind, snapshot)});
  } else if (3 * snapshot.usage.own >= 2 * snapshot.usage.total()) {
    details.push_back(
        {"try",
         fmt::format("{}: use a smaller batch or model, or allow more memory",
                     snapshot.onset == Onset::kLastSeconds ? "it came at one go"
                     : snapshot.onset == Onset::kStartUp ? "it has needed that since its first step"
                                                         : "it is not growing")});
  } else {
    details.push_back({"try", fmt::format("most is {}: {}", kind.place, kind.remedy)});
  }
  return details;
}

Cause About(const MemorySnapshot& snapshot, Cause cause) {
  cause.local_rank = snapshot.rank;
  return OfInnerRank(std::move(cause), snapshot.inner);
}

Bytes TotalOf(const MemorySnapshot& snapshot) {
  return snapshot.whole > 0 ? snapshot.whole : snapshot.usage.total();
}

std::string LimitName(const LeakFound& found) {
  using enum LeakFound::Limit;
  switch (found.limit) {
    case kBudget:
      return ReplaceAll(BudgetName(found.snapshot.resource, found.size), "its",
                        found.snapshot.whole > 0 ? "the command's" : "its");
    case kPool:
      return fmt::format("the limit of {} ({})", found.pool, FormatSize(found.size));
    case kShm:
      return fmt::format("the size of /dev/shm ({})", FormatSize(found.size));
    case kGpu:
      return fmt::format("the size of GPU {}", found.gpu);
  }
  return {};
}

}  // namespace

Event Describe(const BudgetCrossed& crossed) {
  const MemorySnapshot& snapshot = crossed.snapshot;
  const Bytes used = TotalOf(snapshot);
  Cause cause = About(
      snapshot,
      {.kind = snapshot.resource == Resource::kRam ? CauseKind::kRssBudget : CauseKind::kVramBudget,
       .exit_code = kExitOutOfMemory,
       .what =
           fmt::format("reached {}% of its {} budget",
                       100 * used / std::max<Bytes>(crossed.budget, 1), NounOf(snapshot.resource)),
       .details = Diagnosed(
           {{"using", fmt::format("{} of {} ({})", FormatSize(used), FormatSize(crossed.budget),
                                  FlagOf(snapshot.resource))}},
           snapshot)});
  const std::string subject = snapshot.whole > 0 ? "held the most when the command " : "";
  cause.what = subject + cause.what;
  if (crossed.crossing == Crossing::kRecycle)
    return event::RecycleRequested{std::move(cause), crossed.climbed_steeply};
  if (crossed.crossing == Crossing::kWarning) {
    if (subject.empty()) cause.what = "has " + cause.what;
    return event::Noticed{std::move(cause)};
  }
  cause.what = fmt::format("{}went over its {} budget", subject, NounOf(snapshot.resource));
  if (crossed.is_enforced) return event::KillRequested{std::move(cause)};
  cause.details.push_back({"action", "none (--on-budget warn)"});
  return event::Noticed{std::move(cause)};
}

Event Describe(const LeakFound& found) {
  const auto& [trend, time_to_limit, is_before_steps] = found.leak;
  const MemorySnapshot& snapshot = found.snapshot;
  const std::string forecast = fmt::format("at this rate it reaches {} in about {}",
                                           LimitName(found), FormatDuration(time_to_limit));
  const auto growth = static_cast<Bytes>(trend.bytes_per_second * ToSeconds(time_to_limit));
  Cause cause{.what = is_before_steps
                          ? fmt::format("keeps taking {}, and has not begun to train",
                                        NounOf(snapshot.resource))
                          : fmt::format("seems to be leaking {}", NounOf(snapshot.resource)),
              .details = Diagnosed({{"forecast", forecast}}, snapshot)};
  // Not by the leak's own trend: in that of a whole command, its ranks are helpers.
  if (snapshot.renews && RenewingHelps(KindThatGrows(snapshot), snapshot))
    cause.details.push_back({"renew", "its loader workers will be renewed at --renew-loaders-at"});
  return event::Noticed{About(snapshot, cause),
                        LeakForecast{snapshot.resource == Resource::kVram,
                                     snapshot.usage.total() + growth, time_to_limit}};
}

Event Describe(const Shortage& shortage) {
  const PoolSample& pool = shortage.pool;
  const Detail node{
      "node", fmt::format("{} has {} available of {}; the floor is {} (--min-free-mem)", pool.name,
                          FormatSize(std::max<Bytes>(pool.available, 0)), FormatSize(pool.limit),
                          FormatSize(shortage.floor))};
  const std::string total = FormatSize(shortage.job_total);
  if (!shortage.victim)
    return event::Noticed{
        {.what = "is short of memory that others are using", .details = {node, {"using", total}}}};
  const std::string share = fmt::format(
      "{}, of the job's {}",
      FormatSize(shortage.victim->inner ? shortage.victim->usage.total() : shortage.victim_total),
      total);
  return event::KillRequested{
      About(*shortage.victim, {.kind = CauseKind::kNodeMemory,
                               .exit_code = kExitOutOfMemory,

                               .what = "was stopped before the node ran out of memory",
                               .details = Diagnosed({node, {"using", share}}, *shortage.victim)})};
}

Event DescribeFirstRenewal(const RenewalDue& due, bool has_workers) {
  const MemorySnapshot& snapshot = due.snapshot;
  const Bytes used = TotalOf(snapshot);
  Cause cause{
      .kind = CauseKind::kRssBudget,
      .what = fmt::format("{}has reached {}% of its {}",
                          snapshot.whole > 0 ? "holds the most, and the command " : "",
                          100 * used / std::max<Bytes>(due.limit, 1),
                          snapshot.has_budget ? "memory budget" : "share of the node's memory"),
      .details = Diagnosed(
          {{"using", fmt::format("{} of {}", FormatSize(used), FormatSize(due.limit))}}, snapshot)};
  cause.details.push_back(
      {"renew",
       has_workers
           ? "its loader workers that have grown are replaced, now and each time it is back here"
           : "it has no loader workers now that can be renewed"});
  return event::Noticed{About(snapshot, std::move(cause))};
}

Event DescribeFutileRenewal(const RenewalDue& due, Bytes growth) {
  Cause cause{.what = "stays above --renew-loaders-at", .details = Diagnosed({}, due.snapshot)};
  cause.details.push_back(
      {"renew", fmt::format("stopped until its loader workers grow, since it would free only {}",
                            FormatSize(growth))});
  return event::Noticed{About(due.snapshot, std::move(cause))};
}

std::string DescribeLoaderLeftAlone(const std::string& dataset, const std::string& why) {
  return fmt::format("--renew-loaders-at leaves the loader of {} alone: {}",
                     Printable(dataset.substr(0, 200)), Printable(why.substr(0, 200)));
}

void AddOomKill(const OomKill& kill, const PoolSample& smallest, Evidence& evidence) {
  evidence.kind = kill.by_budget ? CauseKind::kRssBudget : CauseKind::kOom;
  evidence.what = kill.by_budget   ? "went over its memory budget and was killed by its cgroup"
                  : kill.of_helper ? "lost a helper process to the kernel's OOM killer"
                                   : "was killed by the kernel's OOM killer";
  const std::string limit =
      kill.by_budget ? BudgetName(Resource::kRam, kill.budget)
                     : fmt::format("{} for {}", FormatSize(smallest.limit), smallest.name);
  evidence.details = Diagnosed(
      {{"peak", FormatSize(kill.peak) + " when last measured"}, {"limit", limit}}, kill.largest);
}

Event DescribeHiddenProcess(int rank, pid_t pid) {
  const std::string why = fmt::format(
      "/proc is mounted with hidepid and hides pid {}, as it does ssh-agent "
      "and all that is not dumpable, so that one's memory is not counted",
      pid);
  return event::Noticed{{.local_rank = rank,
                         .what = "is only partly held to its memory budget",
                         .details = {{"why", why}}}};
}

Event DescribeDeletedState(const std::string& folder) {
  const char* off =
      "rankrun status and stacks, and this attempt's tracebacks and heartbeats; cleanup goes on";
  return event::Noticed{
      {.what = "had its state folder deleted", .details = {{"off", off}, {"folder", folder}}}};
}

}  // namespace rankrun
