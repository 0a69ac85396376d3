#include "supervisor/observe/memory/rank_meter.h"

#include <fcntl.h>
#include <linux/kcmp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "host/kernel_features.h"

namespace rankrun {
namespace {

// Less than this, such as a few semaphores, is not worth reading every mapping for.
constexpr Bytes kNoticeableShared = 1 * kMiB;

// Nothing once half of all descriptors are taken: stopping and cleaning up need them more.
Fd KeepOpen(pid_t pid, const char* file) {
  Fd fd(open(ProcPath(pid, file).c_str(), O_RDONLY | O_CLOEXEC));
  return fd.get() < OpenFileLimit() / 2 ? std::move(fd) : Fd();
}

// It holds the random addresses of the last exec.
std::string ImageOf(pid_t pid) {
  return KernelDividesSharedPages() ? "" : ReadFile(ProcPath(pid, "auxv")).value_or("");
}

}  // namespace

void RankMeter::Walk() {
  std::vector<Process> roots =
      scope_.keeper.pid != 0 ? ChildrenOf(scope_.keeper) : std::vector<Process>();
  if (const auto root = scope_.root.pid != 0 ? ReadProcess(scope_.root.pid) : std::nullopt;
      root && root->id == scope_.root)
    roots.push_back(*root);
  for (const Process& process :
       WithDescendants(roots, [this](const Process& one) { return Excludes(one); }))
    Add(process);
}

bool RankMeter::Adopt(const Process& process) {
  // The parent's pid may be a stranger's by now.
  const auto parent = members_.find(process.parent);
  if (parent != members_.end() ? !parent->second.Reread()
                               : process.parent != scope_.keeper.pid || !IsAlive(scope_.keeper))
    return false;
  if (!Excludes(process)) Add(process);
  return true;
}

std::optional<Process> RankMeter::Member::Reread() const {
  std::optional<Process> now = stat ? ReadOpenStat(stat) : ReadProcess(process.id.pid);
  return now && !now->dead() && now->id == process.id ? now : std::nullopt;
}

ResidentMemory RankMeter::Member::ReadResident() const {
  char text[8 * kKiB];
  const ssize_t length =
      status && process.state != 'Z' ? pread(status.get(), text, sizeof text, 0) : 0;
  const std::optional<ResidentMemory> kept =
      ParseResidentMemory({text, static_cast<size_t>(std::max<ssize_t>(length, 0))});
  return kept ? *kept : ReadResidentMemory(LivingThreadOf(process)).value_or(ResidentMemory());
}

// What an orphan inherited is unknown, so it is taken for its own source until a reading tells.
const RankMeter::Member* RankMeter::ForkedFrom(const Member& member) const {
  const auto parent = members_.find(member.process.parent);
  const Member* source = parent != members_.end() ? &parent->second : &member;
  if (member.image.empty()) return member.process.forked_without_exec ? source : nullptr;
  if (source != &member) return source->image == member.image ? source : nullptr;
  for (const auto& [pid, other] : members_) {
    if (other.image == member.image) return &other;
  }
  return nullptr;
}

void RankMeter::Add(const Process& process) {
  const pid_t pid = process.id.pid;
  if (members_.contains(pid) || process.dead()) return;
  if (process.hidden()) {
    hidden_ = process;
    return;
  }
  Member member{process, KeepOpen(pid, "stat"), KeepOpen(pid, "status"), ImageOf(pid)};
  member.resident = member.ReadResident();
  if (const Member* source = ForkedFrom(member)) {
    member.process.forked_without_exec = true;
    member.inherited = std::min(member.resident.anonymous, source->ReadResident().anonymous);
    member.resident_then.anonymous = member.inherited;
  }
  members_.emplace(pid, std::move(member));
  changed_ = true;
}

bool RankMeter::Refresh(Member& member) {
  std::optional<Process> now = member.Reread();
  if (!now || scope_.left_running.IsMarked(now->id.pid)) return false;
  saw_death_ |= now->dying;
  if (!member.image.empty() && member.process.forked_without_exec)
    now->forked_without_exec = ImageOf(now->id.pid) == member.image;
  const Process before = std::exchange(member.process, std::move(*now));
  if (before.forked_without_exec && !member.process.forked_without_exec) {
    member.inherited = member.resident_then.anonymous = 0;
  }
  if (before.faults != member.process.faults ||
      before.resident_pages != member.process.resident_pages) {
    member.resident = member.ReadResident();
    if (!member.process.forked_without_exec) member.image = ImageOf(before.id.pid);
    changed_ = true;
  }
  return true;
}

void RankMeter::Poll(const MemoryPool& machine, Bytes named_shared) {
  for (auto at = members_.begin(); at != members_.end();) {
    if (Refresh(at->second)) {
      ++at;
      continue;
    }
    const Member& gone = at->second;
    anonymous_then_ -= gone.private_then;
    if (gone.inherited > 0) copied_then_ = std::max<Bytes>(copied_then_ - gone.private_then, 0);
    saw_death_ = changed_ = true;
    at = members_.erase(at);
  }
  named_shared_ = named_shared;
  machine_held_ = machine.anonymous + machine.shared;
  machine_shared_ = machine.shared;
  least_machine_held_ = std::min(least_machine_held_, machine_held_);
  least_machine_shared_ = std::min(least_machine_shared_, machine_shared_);
}

// Between vfork and exec a child reports all of its parent's memory once more.
bool RankMeter::SharesParentsMemory(const Member& member) const {
  const Process& child = member.process;
  const auto parent = members_.find(child.parent);
  if (!child.forked_without_exec || parent == members_.end()) return false;
  const long order = syscall(SYS_kcmp, child.id.pid, child.parent, KCMP_VM, 0, 0);
  if (order >= 0) return order == 0;
  // Containers forbid kcmp. A real fork has fewer pages, as it starts without those of files.
  const Process& other = parent->second.process;
  return child.resident_pages == other.resident_pages && child.virtual_size == other.virtual_size;
}

// The rank itself is its first process, or the program under it if that is only a wrapper.
const RankMeter::Member* RankMeter::Main() const {
  constexpr Bytes kWrapper = 4 * kMiB;
  const auto leader = members_.find(this->leader());
  const Member* main = leader == members_.end() ? nullptr : &leader->second;
  for (size_t depth = 0; main != nullptr && main->resident.anonymous < kWrapper && depth < 8;
       ++depth) {
    const Member* largest = nullptr;
    for (const auto& [pid, member] : members_) {
      if (member.process.parent != main->process.id.pid) continue;
      if (largest == nullptr || member.resident.anonymous > largest->resident.anonymous)
        largest = &member;
    }
    if (largest == nullptr || largest->process.forked_without_exec) break;
    main = largest;
  }
  return main;
}

Bytes RankMeter::SummedAnonymous() const {
  Bytes sum = 0;
  for (const auto& [pid, member] : members_) sum += member.resident.anonymous;
  return sum;
}

Usage RankMeter::ConfirmedUsage() const {
  Bytes anonymous = anonymous_then_;
  Bytes largest = 0;
  for (const auto& [pid, member] : members_) {
    anonymous += member.resident.anonymous - member.resident_then.anonymous;
    largest = std::max(largest, member.resident.anonymous - lazily_freed_);
  }
  // After a reading of several processes, that reading is better than any one's counter.
  anonymous = changed_ ? std::clamp(anonymous, largest, SummedAnonymous()) : anonymous_then_;
  const Member* main = Main();
  Usage usage{.own = main == nullptr ? 0 : std::min(main->resident.anonymous, anonymous),
              .shared = named_shared_ + (members_.empty() ? 0 : nameless_then_),
              .helper_count = static_cast<int>(members_.size()) - (main == nullptr ? 0 : 1)};
  usage.copied = std::min(copied_then_, anonymous - usage.own);
  usage.helpers = anonymous - usage.own - usage.copied;
  usage.pinned = members_.empty() ? 0 : pinned_then_;
  usage.own += usage.pinned;
  usage.shared -= usage.pinned;
  return usage;
}

// With what page faults may have copied, as far as the machine's use has grown.
Bytes RankMeter::UpperEstimate(const Usage& confirmed) const {
  static const Bytes kPage = sysconf(_SC_PAGESIZE);
  Bytes faulted = 0;
  for (const auto& [pid, member] : members_) {
    faulted += static_cast<Bytes>(member.process.faults - member.faults_then) * kPage;
  }
  // Shared memory can grow through write(), with no fault in any process.
  const Bytes unseen = std::min(faulted, machine_held_ - least_machine_held_);
  // Writing to a page that was lazily freed takes it back, with no fault.
  const Bytes anonymous = std::min(anonymous_then_ + unseen + lazily_freed_, SummedAnonymous());
  const Bytes shared = confirmed.shared + confirmed.pinned;
  return std::max(anonymous, confirmed.total() - shared) + shared +
         (members_.empty() ? 0 : machine_shared_ - least_machine_shared_);
}

MemorySample RankMeter::Sample(Bytes unmeasured) const {
  const Usage usage = ConfirmedUsage();
  return {.at = Clock::now(),
          .usage = usage,
          .upper_estimate = UpperEstimate(usage),
          .unmeasured = unmeasured,
          .is_exact = members_.size() == 1 && nameless_then_ + lazily_freed_ < kNoticeableShared &&
                      machine_shared_ - least_machine_shared_ < kNoticeableShared,
          .has_changed = changed_,
          .processes = static_cast<int>(members_.size())};
}

Bytes RankMeter::CountNameless(const std::map<FileKey, NamelessUse>& mapped,
                               const Sharing& sharing) {
  std::map<FileKey, NamelessFile> open;
  for (const auto& [pid, member] : members_)
    open.merge(OpenNamelessFiles(LivingThreadOf(member.process)));
  const std::set<FileKey> known = std::exchange(own_files_, {});
  const auto is_own = [&](const FileKey& key, bool had_name, uint64_t birth, Bytes size) {
    const std::optional<bool> proven = known.contains(key) ? true
                                       : had_name          ? sharing.is_of_job(key)
                                                           : std::nullopt;
    if (proven == true) own_files_.insert(key);
    if (proven) return *proven;
    return !start_.Predates(key, birth) &&
           !(size >= kNoticeableShared && sharing.is_held_outside && sharing.is_held_outside(key));
  };
  Bytes total = 0;
  for (const auto& [key, use] : mapped) {
    if (!open.contains(key) && is_own(key, use.had_name, 0, use.share)) total += use.share;
  }
  for (const auto& [key, file] : open) {
    if (!is_own(key, file.had_name, file.birth, file.allocated)) continue;
    const NamelessUse use = mapped.contains(key) ? mapped.at(key) : NamelessUse();
    // With another rank, each counts its share of what is mapped, and the rest is divided.
    const int others =
        file.allocated - use.share < kNoticeableShared ? 0 : sharing.other_ranks_holding(key);
    total += others == 0
                 ? file.allocated
                 : use.share + std::max<Bytes>(file.allocated - use.resident, 0) / (1 + others);
  }
  return total;
}

bool RankMeter::ReadExactly(const Sharing& sharing) {
  for (auto& [pid, member] : members_) Refresh(member);
  Bytes anonymous = 0;
  Bytes copied = 0;
  Bytes pinned = 0;
  std::map<FileKey, NamelessUse> mapped;
  Bytes lazily_freed = 0;
  std::map<pid_t, Bytes> private_dirty;
  for (const auto& [pid, member] : members_) {
    if (SharesParentsMemory(member)) continue;
    const bool maps_shared = member.resident.shared >= kNoticeableShared;
    const std::optional<ProportionalMemory> exact = ReadProportionalMemory(
        LivingThreadOf(member.process), maps_shared, static_cast<int>(members_.size()));
    ProportionalMemory memory = exact.value_or(ProportionalMemory());
    // A process that has made itself undumpable shows only its counters, and gVisor no more than
    // that.
    if (!exact || !KernelDividesSharedPages()) {
      memory.anonymous = std::max<Bytes>(member.resident.anonymous - member.inherited, 0);
      memory.private_dirty = 0;
    }
    lazily_freed += memory.lazily_freed;
    anonymous += std::max<Bytes>(memory.anonymous - memory.lazily_freed, 0);
    private_dirty[pid] = std::min(memory.private_dirty, member.resident.anonymous);
    const Bytes new_heap = std::max<Bytes>(member.resident.anonymous - member.inherited, 0);
    if (member.inherited > 0) copied += std::max<Bytes>(private_dirty[pid] - new_heap, 0);
    for (const auto& [key, use] : memory.nameless) {
      Bytes& share = mapped[key].share;
      share = KernelDividesSharedPages() ? share + use.share : std::max(share, use.share);
      mapped[key].resident += use.resident;
      mapped[key].had_name = use.had_name;
      pinned += use.is_pinned ? use.share : 0;
    }
  }
  Bytes nameless = CountNameless(mapped, sharing);
  const size_t measured = members_.size();
  Walk();
  if (members_.size() != measured) return false;
  for (const auto& [pid, member] : members_) {
    if (!member.Reread()) return false;
    if (!KernelDividesSharedPages()) anonymous = std::max(anonymous, member.resident.anonymous);
  }
  if (!KernelDividesSharedPages()) {  // only the sandbox's total counts each page once
    anonymous = std::min(anonymous, machine_held_);
    nameless = std::clamp<Bytes>(machine_held_ - anonymous - named_shared_, 0, nameless);
  }
  for (auto& [pid, member] : members_) {
    member.resident_then = member.resident;
    member.faults_then = member.process.faults;
    member.private_then = private_dirty[pid];
  }
  anonymous_then_ = anonymous;
  copied_then_ = copied;
  nameless_then_ = nameless;
  pinned_then_ = std::min(pinned, nameless);
  least_machine_held_ = machine_held_;
  least_machine_shared_ = machine_shared_;
  lazily_freed_ = lazily_freed;
  changed_ = false;
  return true;
}

std::vector<Process> RankMeter::Processes() const {
  std::vector<Process> processes;
  processes.reserve(members_.size());
  for (const auto& [pid, member] : members_) processes.push_back(member.process);
  return processes;
}

std::optional<Process> RankMeter::MainProcess() const {
  const Member* main = Main();
  return main != nullptr ? std::optional(main->process) : std::nullopt;
}

bool RankMeter::LeaderIsWell() const {
  const auto leader = members_.find(this->leader());
  return leader != members_.end() && !leader->second.process.dying;
}

}  // namespace rankrun
