#include "host/process_memory.h"

#include <fcntl.h>

#include <algorithm>

#include "base/fd.h"
#include "base/files.h"
#include "base/text.h"
#include "host/ipc/object.h"
#include "host/kernel_features.h"
#include "host/mappings.h"
#include "host/process.h"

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

void AddEntry(const Mapping& mapping, std::string_view fields, ProportionalMemory& memory) {
  const auto field = [&](std::string_view key) { return FindAmount(fields, key).value_or(0); };
  const Bytes resident = field("Rss:");
  const Bytes share = field("Pss:");
  memory.anonymous += field("SwapPss:");
  if (resident == 0) return;
  if (!mapping.shared) {
    // A private mapping of a file mixes the file's pages with copies of them.
    const double copied = static_cast<double>(field("Anonymous:")) / static_cast<double>(resident);
    memory.anonymous += static_cast<Bytes>(static_cast<double>(share) * copied);
    memory.private_dirty += field("Private_Dirty:");
  } else if (IsNameless(mapping.path)) {
    NamelessUse& use = memory.nameless[{mapping.device, mapping.inode}];
    use.share += share;
    use.resident += resident;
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

ProportionalMemory ParseSmaps(std::string_view text) {
  ProportionalMemory memory;
  ForEachMapping(text, [&](const Mapping& mapping, std::string_view fields) {
    AddEntry(mapping, fields, memory);
  });
  return memory;
}

std::optional<ProportionalMemory> ReadProportionalMemory(pid_t pid, bool maps_shared_memory) {
  static const bool kRollupHasKinds =  // since Linux 5.3
      Contains(ReadFile("/proc/self/smaps_rollup").value_or(""), "Pss_Anon:");
  const bool in_full = maps_shared_memory || !kRollupHasKinds;
  const std::string text =
      ReadFile(ProcPath(pid, in_full ? "smaps" : "smaps_rollup"), kLongestSmaps).value_or("");
  if (text.empty()) return std::nullopt;
  if (in_full) return ParseSmaps(text);
  const auto field = [&](std::string_view key) { return FindAmount(text, key).value_or(0); };
  return ProportionalMemory{field("Pss_Anon:") + field("SwapPss:"), field("Private_Dirty:")};
}

JobStart JobStart::Now() {
  JobStart start;
  start.time_ = static_cast<uint64_t>((UnixTime() - 0.02) * 1e9);  // files are stamped in ticks
  // A mapping shows no birth time, but a tmpfs that keeps those also numbers its files in order.
  const Result<Fd> probe = Open(SHM_FOLDER, O_TMPFILE | O_RDWR, 0600);
  const auto file =
      probe ? LookAt(fmt::format("/proc/self/fd/{}", probe->get()), true) : std::nullopt;
  if (file && file->birth != 0) start.next_in_shm_ = {file->device, file->inode};
  return start;
}

bool JobStart::Predates(const FileKey& key, uint64_t birth) const {
  if (key.first == next_in_shm_.first) return key.second < next_in_shm_.second;
  return birth != 0 && birth < time_;
}

std::map<FileKey, NamelessFile> OpenNamelessFiles(pid_t pid) {
  std::map<FileKey, NamelessFile> files;
  const std::string folder = ProcPath(pid, "fd/");
  for (const std::string& fd : ListFolder(folder)) {
    if (!IsNameless(ReadLink(folder + fd).value_or(""))) continue;
    if (const auto file = LookAt(folder + fd, true); file && file->links == 0) {
      files[{file->device, file->inode}] = {file->allocated, file->birth};
    }
  }
  return files;
}

}  // namespace rankrun
