#include "host/ipc/claims.h"

#include <link.h>
#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "host/ipc/journal.h"

namespace rankrun {
namespace {

constexpr uint64_t kInitialPidNamespace = 0xEFFFFFFC;

// Containers that share the host's /dev/shm number their processes alike, so there a pid in a
// name proves nothing. It does if /dev/shm was made for this PID namespace.
bool PidsInNamesAreOurs() {
  if (StatFile("/proc/self/ns/pid", true).value_or(FileFacts()).inode == kInitialPidNamespace) {
    return true;
  }
  const std::optional<Process> init = ReadProcess(1);
  const std::optional<FileFacts> folder = StatFile(SHM_FOLDER, true);
  return init && folder && folder->birth >= StartedAt(init->id);
}

}  // namespace

bool IsStaticProgram(const std::string& path) {
  const std::string head = ReadFile(path, 4 * kKiB).value_or("");
  ElfW(Ehdr) file{};
  if (head.size() < sizeof file || !head.starts_with(ELFMAG)) return false;
  std::memcpy(&file, head.data(), sizeof file);
  for (size_t at = 0; at < file.e_phnum; ++at) {
    ElfW(Phdr) segment{};
    const size_t offset = file.e_phoff + at * sizeof segment;
    if (offset > head.size() - sizeof segment) return false;
    std::memcpy(&segment, head.data() + offset, sizeof segment);
    if (segment.p_type == PT_INTERP) return false;
  }
  return true;
}

std::vector<ProcessId> WithoutJournal(const std::vector<Process>& processes,
                                      std::set<JournalNote>* reasons) {
  std::vector<ProcessId> without;
  for (const Process& process : processes) {
    if (process.dead() || process.state == 'D') continue;  // reading would fail, or might block
    const pid_t pid = process.id.pid;
    const Result<std::string> variables = ReadFile(ProcPath(pid, "environ"), 4 * kMiB);
    if (!variables) continue;
    const bool is_static = IsStaticProgram(ProcPath(pid, "exe"));
    if (!is_static && Contains(*variables, JOURNAL_VARIABLE "=") &&
        Contains(*variables, RANKRUN_JOURNAL_LIBRARY))
      continue;
    without.push_back(process.id);
    // A process that sets its title overwrites its environment, and one in exec shows none.
    if (reasons == nullptr || process.dying || process.forked_without_exec) continue;
    const std::string maps =
        is_static ? "" : ReadFile(ProcPath(pid, "maps"), 16 * kMiB).value_or("");
    if (is_static) reasons->insert(kNoteStaticProgram);
    if (Contains(maps, "/libc") && !Contains(maps, RANKRUN_JOURNAL_LIBRARY))
      reasons->insert(kNoteLibraryDropped);
  }
  return without;
}

pid_t PidInName(std::string_view name) {
  name.remove_prefix(std::min(name.size(), name.find_first_of("0123456789")));
  return ToNumber<pid_t>(name.substr(0, name.find('_'))).value_or(0);
}

void ClaimObjectsOf(const std::vector<ProcessId>& processes, const std::string& journal, int rank) {
  if (processes.empty()) return;
  const auto created = [&](pid_t pid, uint64_t birth) {
    const auto creator = std::ranges::find(processes, pid, &ProcessId::pid);
    return creator != processes.end() && birth >= StartedAt(*creator);
  };
  if (PidsInNamesAreOurs()) {
    for (const std::string& name : ListFolder(SHM_FOLDER)) {
      const std::string path = SHM_FOLDER + name;
      const std::optional<FileFacts> file = BearsPid(name.c_str()) ? StatFile(path) : std::nullopt;
      if (file && created(PidInName(name), file->born_by())) {
        AppendToJournal(journal, {kIpcSharedMemory, path, file->device, file->inode, file->birth},
                        rank);
      }
    }
  }
  for (const SysvSegment& segment : ListSysvSegments()) {
    // The kernel gives this pid in our namespace, but the time only in whole seconds.
    if (!created(segment.creator, segment.changed + kSecondInNanoseconds)) continue;
    AppendToJournal(journal,
                    {kIpcSysvMemory, std::to_string(segment.key), OwnIpcNamespace(),
                     static_cast<uint64_t>(segment.id), segment.changed},
                    rank);
  }
}

}  // namespace rankrun
