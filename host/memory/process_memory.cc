#include "host/memory/process_memory.h"

#include <fcntl.h>

#include <algorithm>

#include "base/fd.h"
#include "base/files.h"
#include "base/text.h"
#include "host/ipc/object.h"
#include "host/kernel_features.h"
#include "host/memory/mappings.h"
#include "host/process/process.h"

namespace rankrun {
namespace {

constexpr size_t kLongestSmaps = 256 * kMiB;
constexpr Bytes kMostKib = Bytes{1} << 40;  // so that sums cannot overflow

bool IsNameless(std::string_view path) {
  if (path.starts_with("[anon_shmem")) return true;
  return path.ends_with(" (deleted)") &&
         (path.starts_with("/dev/zero") || path.starts_with("/memfd:") ||
          path.starts_with(SHM_FOLDER));
}

// O_TMPFILE makes files that show as "#" and a number.
bool HadName(std::string_view path) {
  return path.starts_with(SHM_FOLDER) && !BaseName(path).starts_with('#');
}

void ForEachMapping(std::string_view smaps, const auto& visit) {
  while (!smaps.empty()) {
    const std::optional<Mapping> mapping = ParseMappingLine(smaps.substr(0, smaps.find('\n')));
    const size_t end =
        smaps.find('\n', smaps.find("\nVmFlags:") + 1);  // the last field of an entry
    if (mapping) visit(*mapping, smaps.substr(0, end));
    if (end == std::string_view::npos) break;
    smaps.remove_prefix(end + 1);
  }
}

void AddEntry(const Mapping& mapping, std::string_view fields, int processes, bool uses_gpu,
              ProportionalMemory& memory) {
  const auto field = [&](std::string_view key) { return FindAmount(fields, key).value_or(0); };
  const Bytes resident = field("Rss:");
  const Bytes share = field("Pss:");
  memory.anonymous += field("SwapPss:");
  if (resident == 0) return;
  if (!mapping.shared) {
    const Bytes copies = std::min(field("Anonymous:"), resident);
    const Bytes own = std::min(field("Private_Dirty:"), copies);
    const Bytes most = std::min(copies, share);
    const Bytes least = std::clamp<Bytes>(share - (resident - copies), 0, most);
    memory.anonymous += std::clamp(own + (copies - own) / processes, least, most);
    memory.uncertain += most - least;
    memory.private_dirty += own;
    if (const Bytes freed = field("LazyFree:"); freed > 0) {
      const std::optional<Bytes> dirty = FindAmount(fields, "Pss_Dirty:");  // since Linux 6.0
      const double part = static_cast<double>(freed) / static_cast<double>(resident);
      memory.lazily_freed += std::clamp<Bytes>(
          dirty ? share - *dirty
                : static_cast<Bytes>(static_cast<double>(share) * std::min(part, 1.0)),
          0, freed);
    }
  } else if (IsNameless(mapping.path)) {
    NamelessUse& use = memory.nameless[{mapping.device, mapping.inode}];
    use.share += share;
    use.resident += resident;
    use.had_name = HadName(mapping.path);
    // CUDA takes pinned memory as a shared anonymous map. One that forks do not get is not shared.
    use.is_pinned = mapping.path.starts_with("/dev/zero") &&
                    (uses_gpu || Contains(fields.substr(fields.rfind('\n') + 1), " dc"));
  }
}

}  // namespace

std::optional<Bytes> FindAmount(std::string_view text, std::string_view key) {
  for (size_t at = text.find(key); at != std::string_view::npos; at = text.find(key, at + 1)) {
    const size_t end = at + key.size();
    if ((at > 0 && text[at - 1] != '\n') || end == text.size() ||
        !Contains(" \t", text.substr(end, 1)))
      continue;
    const std::string_view value = Trim(text.substr(end, text.find('\n', end) - end));
    const std::optional<Bytes> number = ToNumber<Bytes>(value.substr(0, value.find(' ')));
    if (!number || !value.ends_with(" kB")) return number;
    return std::clamp<Bytes>(*number, 0, kMostKib) * kKiB;
  }
  return std::nullopt;
}

std::optional<ResidentMemory> ParseResidentMemory(std::string_view status) {
  const std::optional<Bytes> anonymous = FindAmount(status, "RssAnon:");
  if (!anonymous) return std::nullopt;
  return ResidentMemory{*anonymous + FindAmount(status, "VmSwap:").value_or(0),
                        FindAmount(status, "RssShmem:").value_or(0)};
}

std::optional<ResidentMemory> ReadResidentMemory(pid_t pid) {
  if (KernelDividesSharedPages())
    return ParseResidentMemory(ReadFile(ProcPath(pid, "status")).value_or(""));
  const Result<std::string> smaps = ReadFile(ProcPath(pid, "smaps"), kLongestSmaps);
  if (!smaps) return std::nullopt;
  ResidentMemory memory;
  ForEachMapping(*smaps, [&](const Mapping& mapping, std::string_view fields) {
    memory.anonymous += FindAmount(fields, "Anonymous:").value_or(0);
    if (mapping.shared && IsNameless(mapping.path))
      memory.shared += FindAmount(fields, "Rss:").value_or(0);
  });
  return memory;
}

ProportionalMemory ParseSmaps(std::string_view text, int processes) {
  ProportionalMemory memory;
  const bool uses_gpu = Contains(text, " /dev/nvidia");
  ForEachMapping(text, [&](const Mapping& mapping, std::string_view fields) {
    AddEntry(mapping, fields, std::max(processes, 1), uses_gpu, memory);
  });
  return memory;
}

std::optional<ProportionalMemory> ReadProportionalMemory(pid_t pid, bool maps_shared_memory,
                                                         int processes) {
  static const bool kRollupHasKinds =  // since Linux 5.3
      Contains(ReadFile("/proc/self/smaps_rollup").value_or(""), "Pss_Anon:");
  const auto read = [&](const char* file) {
    return ReadFile(ProcPath(pid, file), kLongestSmaps).value_or("");
  };
  const auto anonymous_in = [](std::string_view rollup) {
    return FindAmount(rollup, "Pss_Anon:").value_or(0) + FindAmount(rollup, "SwapPss:").value_or(0);
  };
  // Each file costs a walk of every page, so the second is read only if it adds something.
  std::string rollup = kRollupHasKinds && !maps_shared_memory ? read("smaps_rollup") : "";
  if (!rollup.empty() && FindAmount(rollup, "LazyFree:") < kMiB)
    return ProportionalMemory{anonymous_in(rollup),
                              FindAmount(rollup, "Private_Dirty:").value_or(0)};
  const std::string smaps = read("smaps");
  if (smaps.empty()) return std::nullopt;
  ProportionalMemory memory = ParseSmaps(smaps, processes);
  if (kRollupHasKinds && rollup.empty() && memory.uncertain >= kMiB) rollup = read("smaps_rollup");
  if (!rollup.empty()) memory.anonymous = anonymous_in(rollup);
  return memory;
}

JobStart JobStart::Now() {
  JobStart start;
  start.time_ = static_cast<uint64_t>((UnixTime() - 0.02) * 1e9);  // files are stamped in ticks
  // A mapping shows no birth time, but a tmpfs that keeps those also numbers its files in order.
  const Result<Fd> probe = Open(SHM_FOLDER, O_TMPFILE | O_RDWR, 0600);
  const auto file =
      probe ? StatFile(fmt::format("/proc/self/fd/{}", probe->get()), true) : std::nullopt;
  if (file && file->birth != 0) start.next_in_shm_ = {file->device, file->inode};
  return start;
}

bool JobStart::Predates(const FileKey& key, uint64_t birth) const {
  if (key.first == next_in_shm_.first) return key.second < next_in_shm_.second;
  return birth != 0 && birth < time_;
}

std::set<FileKey> MappedNamelessFiles(pid_t pid) {
  std::set<FileKey> files;
  const std::string maps = ReadFile(ProcPath(pid, "maps"), kLongestSmaps).value_or("");
  for (const std::string_view line : Split(maps, '\n')) {
    const std::optional<Mapping> mapping = ParseMappingLine(line);
    if (mapping && IsNameless(mapping->path)) files.emplace(mapping->device, mapping->inode);
  }
  return files;
}

std::map<FileKey, NamelessFile> OpenNamelessFiles(pid_t pid) {
  std::map<FileKey, NamelessFile> files;
  const std::string folder = ProcPath(pid, "fd/");
  for (const std::string& fd : ListFolder(folder)) {
    const std::string path = ReadLink(folder + fd).value_or("");
    if (!IsNameless(path)) continue;
    if (const auto file = StatFile(folder + fd, true); file && file->links == 0) {
      files[{file->device, file->inode}] = {file->allocated, file->birth, HadName(path)};
    }
  }
  return files;
}

}  // namespace rankrun
