#include "base/result.h"
#include "base/text.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

enum class Part { kOwnHeap, kPinned, kHelperHeap, kCopied, kShared, kGpu };

const char* NameOf(Part part) {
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

std::string Where(const MemoryUse& use) {
  const Usage& usage = use.usage;
  std::vector<std::string> parts;
  if (use.resource == Resource::kVram) {
    for (const auto& [gpu, bytes] : use.by_gpu)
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
Part PartThatGrows(const MemoryUse& use) {
  if (use.resource == Resource::kVram) return Part::kGpu;
  const std::optional<GrowthCause>& cause = use.grows;
  if (cause && cause->kind == GrowthCause::Kind::kCopiedAfterFork) return Part::kCopied;
  if (!cause || cause->kind != GrowthCause::Kind::kHolders || cause->growers.empty())
    return LargestPart(use.trend ? use.trend->growth : use.usage);
  const Grower& grower = cause->growers[0];
  const Holder& holder = grower.holder;
  if (2 * holder.shared > holder.ram) return Part::kShared;
  if (grower.workers > 0) return Part::kHelperHeap;
  return 2 * holder.pinned > holder.ram ? Part::kPinned : Part::kOwnHeap;
}

bool RenewingHelps(const MemoryUse& use) {
  const Part part = PartThatGrows(use);
  return (part == Part::kHelperHeap || part == Part::kCopied) && use.has_renewable_loaders;
}

// Those that would carry this leak to its end.
std::string FlagsFor(const MemoryUse& use) {
  if (RenewingHelps(use)) return use.renews ? "" : "add --renew-loaders-at 80% to finish as it is";
  if (use.recycles) return "";
  return fmt::format("add {}--recycle-at 90%{} to restart from its own saves",
                     use.has_budget ? "" : FlagOf(use.resource) + std::string(" 90% "),
                     use.watches_saves ? "" : " --checkpoint-dir DIR");
}

// The `where`, `trend` and `grows` lines. They are all that a job gets which may yet level off.
void AddMeasures(const MemoryUse& use, Account& account) {
  account.Add("where", Where(use));
  if (!use.trend) return;
  account.Add("trend", fmt::format("{}, {}", FormatRate(use.trend->bytes_per_second),
                                   NameOf(PartThatGrows(use))));
  if (use.grows) account.Add("grows", Describe(*use.grows, use.resource));
}

// The `try` line too. It has a remedy only for a cause that a census has found.
void AddMeasuresAndAdvice(const MemoryUse& use, Account& account) {
  AddMeasures(use, account);
  std::vector<std::string> advice;
  if (use.trend) {
    advice = {use.grows ? RemedyFor(*use.grows, use) : "", FlagsFor(use)};
    std::erase(advice, "");
  } else {
    advice = {fmt::format("{}: make it need less, or allow more memory",
                          use.onset == Onset::kLastSeconds ? "it came at one go"
                          : use.onset == Onset::kStartUp ? "it has needed that since its first step"
                                                         : "it is not growing")};
  }
  if (!advice.empty()) account.Add("try", Join(advice, "; or "));
}

void AddUseOfBudget(const MemoryUse& use, Bytes budget, Account& account) {
  account.Add("using", fmt::format("{} of {} ({})", FormatSize(use.total()), FormatSize(budget),
                                   FlagOf(use.resource)));
}

Bytes PercentOf(const MemoryUse& use, Bytes limit) {
  return 100 * use.total() / std::max<Bytes>(limit, 1);
}

std::string LimitName(const LeakFound& found) {
  using enum LeakFound::Limit;
  switch (found.limit) {
    case kBudget:
      return ReplaceAll(BudgetName(found.use.resource, found.size), "its",
                        found.use.whole > 0 ? "the command's" : "its");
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

void Word(const BudgetCrossed& fact, Account& account) {
  const MemoryUse& use = fact.use;
  const bool warns = fact.crossing == Crossing::kWarning;
  const char* subject = use.whole > 0 ? "held the most when the command " : warns ? "has " : "";
  account.what = fact.crossing == Crossing::kOver
                     ? fmt::format("{}went over its {} budget", subject, NounOf(use.resource))
                     : fmt::format("{}reached {}% of its {} budget", subject,
                                   PercentOf(use, fact.budget), NounOf(use.resource));
  AddUseOfBudget(use, fact.budget, account);
  (warns ? AddMeasures : AddMeasuresAndAdvice)(use, account);
  if (fact.crossing == Crossing::kOver && !fact.is_enforced)
    account.Add("action", "none (--on-budget warn)");
}

void Word(const OutgrowsSaves& fact, Account& account) {
  using enum OutgrowsSaves::Limit;
  account.what = fmt::format("would {} before the next save, and is recycled",
                             fact.limit == kRecycleAt ? "pass --recycle-at"
                             : fact.limit == kBudget  ? "near its budget"
                                                      : "nearly fill the node's memory");
  if (fact.limit == kNode) {
    account.Add("using", fmt::format("the node's ranks hold {} of the {} that it has for them",
                                     FormatSize(fact.use.total()), FormatSize(fact.budget)));
  } else {
    AddUseOfBudget(fact.use, fact.budget, account);
  }
  if (fact.use.grows) account.Add("grows", Describe(*fact.use.grows, fact.use.resource));
}

void Word(const LeakFound& fact, Account& account) {
  const char* noun = NounOf(fact.use.resource);
  account.what = fact.leak.is_before_steps
                     ? fmt::format("keeps taking {}, and has not begun to train", noun)
                     : fmt::format("seems to be leaking {}", noun);
  account.Add("forecast", fmt::format("at this rate it reaches {} in about {}", LimitName(fact),
                                      FormatDuration(fact.leak.time_to_limit)));
  AddMeasuresAndAdvice(fact.use, account);
  // Not by the leak's own trend: in that of a whole command, its ranks are helpers.
  if (fact.use.renews && RenewingHelps(fact.use))
    account.Add("renew", "its loader workers will be renewed at --renew-loaders-at");
}

void Word(const Shortage& fact, Account& account) {
  const auto& [pool, floor, job_total, victim, victim_total] = fact;
  account.what = victim ? "was stopped before the node ran out of memory"
                        : "is short of memory that others are using";
  account.Add("node", fmt::format("{} has {} available of {}; the floor is {} (--min-free-mem)",
                                  pool.name, FormatSize(std::max<Bytes>(pool.available, 0)),
                                  FormatSize(pool.limit), FormatSize(floor)));
  if (!victim) return account.Add("using", FormatSize(job_total));
  account.Add("using",
              fmt::format("{}, of the job's {}",
                          FormatSize(victim->whole > 0 ? victim->usage.total() : victim_total),
                          FormatSize(job_total)));
  AddMeasuresAndAdvice(*victim, account);
}

void Word(const OomKill& fact, Account& account) {
  account.what = fact.by_budget   ? "went over its memory budget and was killed by its cgroup"
                 : fact.of_helper ? "lost a helper process to the kernel's OOM killer"
                                  : "was killed by the kernel's OOM killer";
  account.Add("peak", FormatSize(fact.peak) + " when last measured");
  account.Add("limit", fact.by_budget
                           ? BudgetName(Resource::kRam, fact.budget)
                           : fmt::format("{} for {}", FormatSize(fact.pool.limit), fact.pool.name));
  AddMeasuresAndAdvice(fact.largest, account);
}

void Word(const RenewalDue& fact, Account& account) {
  const MemoryUse& use = fact.use;
  if (fact.frees_only) {
    account.what = "stays above --renew-loaders-at";
    AddMeasures(use, account);
    return account.Add("renew", "stopped until its loader workers grow, since it would free only " +
                                    FormatSize(*fact.frees_only));
  }
  account.what = fmt::format(
      "{}has reached {}% of its {}", use.whole > 0 ? "holds the most, and the command " : "",
      PercentOf(use, fact.limit), use.has_budget ? "memory budget" : "share of the node's memory");
  account.Add("using", fmt::format("{} of {}", FormatSize(use.total()), FormatSize(fact.limit)));
  AddMeasures(use, account);
  account.Add(
      "renew",
      fact.has_workers
          ? "its loader workers that have grown are replaced, now and each time it is back here"
          : "it has no loader workers now that can be renewed");
}

std::string Describe(const RenewalAnswer& found) {
  return fmt::format("--renew-loaders-at leaves the loader of {} alone: {}",
                     Printable(found.dataset), Printable(found.obstacle));
}

void Word(const HiddenProcess& fact, Account& account) {
  account.what = "is only partly held to its memory budget";
  account.Add("why",
              fmt::format("/proc is mounted with hidepid and hides pid {}, as it does ssh-agent "
                          "and all that is not dumpable, so that one's memory is not counted",
                          fact.pid));
}

void Word(const StateDeleted& fact, Account& account) {
  account.what = "had its state folder deleted";
  account.Add(
      "off",
      "rankrun status and stacks, and this attempt's tracebacks and heartbeats; cleanup goes on");
  account.Add("folder", fact.folder);
}

}  // namespace rankrun
