#include "supervisor/report/memory_diagnosis.h"

#include <algorithm>

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/report/growth_diagnosis.h"

namespace rankrun {
namespace {

enum class Part { kOwnHeap, kPinned, kHelperHeap, kCopied, kShared, kGpu };

const char* PlaceOf(Part part) {
  switch (part) {
    case Part::kOwnHeap:
      return "in the rank's own heap";
    case Part::kPinned:
      return "in pinned memory";
    case Part::kHelperHeap:
      return "in the heaps of its loaders or other helpers";
    case Part::kCopied:
      return "in pages that loaders copy from the parent after fork (copy-on-write)";
    case Part::kShared:
      return "in shared memory";
    case Part::kGpu:
      return "in GPU memory";
  }
  return "";
}

Part LargestPart(const Usage& parts) {
  const Bytes most = std::max({parts.own, parts.helpers, parts.copied, parts.shared});
  if (most == parts.own) return 2 * parts.pinned > parts.own ? Part::kPinned : Part::kOwnHeap;
  return most == parts.copied   ? Part::kCopied
         : most == parts.shared ? Part::kShared
                                : Part::kHelperHeap;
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
  if (usage.pinned >= kMiB) parts.back() += fmt::format(" ({} pinned)", FormatSize(usage.pinned));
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

// Several parts may be rising, as pages are copied beside a leak. A variable that explains the
// growth says which one matters.
Part PartThatGrows(const MemorySnapshot& snapshot) {
  if (snapshot.resource == Resource::kVram) return Part::kGpu;
  const std::optional<GrowthCause>& cause = snapshot.grows;
  if (cause && cause->kind == GrowthCause::Kind::kCopiedAfterFork) return Part::kCopied;
  if (!cause || cause->kind != GrowthCause::Kind::kHolders)
    return LargestPart(snapshot.trend ? snapshot.trend->growth : snapshot.usage);
  const Grower& grower = cause->growers.at(0);
  const Holder& holder = grower.holder;
  if (2 * holder.shared > holder.ram) return Part::kShared;
  if (grower.workers > 0) return Part::kHelperHeap;
  return 2 * holder.pinned > holder.ram ? Part::kPinned : Part::kOwnHeap;
}

bool RenewingHelps(const MemorySnapshot& snapshot) {
  const Part part = PartThatGrows(snapshot);
  return (part == Part::kHelperHeap || part == Part::kCopied) && snapshot.has_renewable_loaders;
}

// Those that would carry this leak to its end.
std::string FlagsFor(const MemorySnapshot& snapshot) {
  if (RenewingHelps(snapshot))
    return snapshot.renews ? "" : "add --renew-loaders-at 80% to finish as it is";
  if (snapshot.recycles) return "";
  return fmt::format("add {}--recycle-at 90%{} to restart from its own saves",
                     snapshot.has_budget ? "" : FlagOf(snapshot.resource) + std::string(" 90% "),
                     snapshot.watches_saves ? "" : " --checkpoint-dir DIR");
}

// Adds the `where`, `trend` and `grows` lines. They are all that a job gets which may yet level
// off.
std::vector<Detail> Measured(std::vector<Detail> details, const MemorySnapshot& snapshot) {
  details.push_back({"where", Where(snapshot)});
  if (!snapshot.trend) return details;
  details.push_back({"trend", fmt::format("{}, {}", FormatRate(snapshot.trend->bytes_per_second),
                                          PlaceOf(PartThatGrows(snapshot)))});
  if (snapshot.grows) details.push_back({"grows", Describe(*snapshot.grows, snapshot.resource)});
  return details;
}

// Adds the `try` line too. It has a remedy only for a cause that a census has found.
std::vector<Detail> Diagnosed(std::vector<Detail> details, const MemorySnapshot& snapshot) {
  details = Measured(std::move(details), snapshot);
  std::vector<std::string> advice;
  if (snapshot.trend) {
    advice = {snapshot.grows ? RemedyFor(*snapshot.grows, snapshot) : "", FlagsFor(snapshot)};
    std::erase(advice, "");
  } else {
    advice = {fmt::format("{}: make it need less, or allow more memory",
                          snapshot.onset == Onset::kLastSeconds ? "it came at one go"
                          : snapshot.onset == Onset::kStartUp
                              ? "it has needed that since its first step"
                              : "it is not growing")};
  }
  if (!advice.empty()) details.push_back({"try", Join(advice, "; or ")});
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
       .details = (crossed.crossing == Crossing::kWarning ? Measured : Diagnosed)(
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
  if (snapshot.renews && RenewingHelps(snapshot))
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
      .details = Measured(
          {{"using", fmt::format("{} of {}", FormatSize(used), FormatSize(due.limit))}}, snapshot)};
  cause.details.push_back(
      {"renew",
       has_workers
           ? "its loader workers that have grown are replaced, now and each time it is back here"
           : "it has no loader workers now that can be renewed"});
  return event::Noticed{About(snapshot, std::move(cause))};
}

Event DescribeFutileRenewal(const RenewalDue& due, Bytes growth) {
  Cause cause{.what = "stays above --renew-loaders-at", .details = Measured({}, due.snapshot)};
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
