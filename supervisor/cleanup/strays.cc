#include "supervisor/cleanup/strays.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <thread>

#include "base/files.h"
#include "base/text.h"
#include "host/ipc/claims.h"
#include "host/process/process_tag.h"
#include "supervisor/cleanup/survivors.h"

namespace rankrun {
namespace {

bool IsOwnProcess(pid_t pid) {
  const std::optional<FileFacts> folder = StatFile(ProcPath(pid, ""));
  return folder && folder->owner == geteuid() && pid != getpid() && pid != 1;
}

bool WasAdopted(const Process& process) {
  // A container's first process, such as its shell, also has children of its own.
  if (process.parent == 1) {
    const bool init_is_ours = StatFile("/proc/1").value_or(FileFacts()).owner == geteuid();
    return !init_is_ours || getsid(process.id.pid) != getsid(1);
  }
  return ReadProcess(process.parent).value_or(Process()).name == "systemd";
}

bool IsDesktopOrService(const Process& process, const std::vector<HeldFile>& files) {
  const pid_t pid = process.id.pid;
  if (process.name.starts_with("nvidia-") || process.name.starts_with("rr-")) return true;
  if (process.state != 'D' &&
      Contains(ReadFile(ProcPath(pid, "environ")).value_or(""), "LOCAL_RANK=")) {
    return false;
  }
  const auto draws = [](const HeldFile& file) {
    return file.path == "/dev/nvidia-modeset" || file.path.starts_with("/dev/dri/");
  };
  return std::ranges::any_of(files, draws) ||
         Contains(ReadFile(ProcPath(pid, "cgroup")).value_or(""), ".service\n");
}

bool IsLibraryName(const std::string& name) {
  const char* text = name.c_str();
  if (BearsPid(text)) return !ReadProcess(PidInName(name));  // a running job's, unless it is gone
  return name.starts_with("sem.") || IsNcclSegment(text) || IsOpenMpiSegment(text) ||
         FitsPattern(text, "cuda.shm.*") || FitsPattern(text, "psm_????????") ||
         FitsPattern(text, "pym-#-????????");
}

}  // namespace

std::vector<StrayProcess> FindStrayProcesses(const GpuSnapshot& snapshot,
                                             const std::vector<FoundRun>& runs) {
  std::map<pid_t, StrayProcess> holders;
  for (const pid_t pid : AllPids()) {
    const std::optional<Process> process = IsOwnProcess(pid) ? ReadProcess(pid) : std::nullopt;
    const auto belongs = [&](const FoundRun& run) { return HasProcessTag(pid, run.record.tag); };
    if (!process || process->dead() || std::ranges::any_of(runs, belongs)) continue;
    const std::vector<HeldFile> files = FilesHeldBy(pid, process->state != 'D');
    StrayProcess holder{*process, DescribeProcess(*process), GpuMinorsIn(files)};
    if (holder.gpus.empty() || IsDesktopOrService(*process, files)) continue;
    holder.age = AgeOf(process->id);
    for (const Gpu& gpu : snapshot.gpus) {
      for (const GpuProcess& listed : gpu.processes) {
        if (listed.pid == pid && listed.used)
          holder.gpu_memory = holder.gpu_memory.value_or(0) + *listed.used;
      }
    }
    holders[pid] = std::move(holder);
  }
  std::vector<StrayProcess> strays;
  for (const auto& [pid, holder] : holders) {
    const Process* top = &holder.process;
    for (size_t steps = 0; holders.contains(top->parent) && steps < holders.size(); ++steps) {
      top = &holders.at(top->parent).process;
    }
    if (WasAdopted(*top)) strays.push_back(holder);
  }
  return strays;
}

std::vector<StrayObject> FindStrayObjects(const std::vector<FoundRun>& runs,
                                          const std::vector<std::string>& keep_patterns) {
  OwnedObjects of_runs;
  for (const FoundRun& run : runs) {
    if (!Exists(JournalPath(run.folder)) || run.state == FoundRun::State::kUnknowable) continue;
    Journal journal(JournalPath(run.folder));
    journal.CatchUp();
    of_runs.merge(journal.objects());
  }
  std::vector<StrayObject> strays;
  UseCheck use;
  for (const std::string& name : ListFolder(SHM_FOLDER)) {
    const std::string path = SHM_FOLDER + name;
    const std::optional<FileFacts> file = IsLibraryName(name) ? StatFile(path) : std::nullopt;
    if (!file) continue;
    const IpcObject object{name.starts_with("sem.") ? kIpcSemaphore : kIpcSharedMemory, path,
                           file->device, file->inode, file->birth};
    if (!SizeIfPresent(object) || of_runs.contains(object) || IsKept(object, keep_patterns) ||
        use.UserOf(object)) {
      continue;
    }
    strays.push_back(
        {object, file->allocated,
         FromSeconds(std::max(0.0, UnixTime() - static_cast<double>(file->born_by()) / 1e9))});
  }
  std::ranges::sort(strays, {}, &StrayObject::object);
  return strays;
}

std::vector<std::string> KillStrays(const std::vector<StrayProcess>& strays, Duration patience) {
  for (const StrayProcess& stray : strays) SignalProcess(stray.process.id, SIGKILL);
  std::vector<std::string> survivors;
  const Instant give_up_at = Clock::now() + patience;
  for (const StrayProcess& stray : strays) {
    const ProcessId id = stray.process.id;
    while (IsAlive(id) && Clock::now() < give_up_at) std::this_thread::sleep_for(2ms);
    if (IsAlive(id))
      survivors.push_back(DescribeSurvivor(ReadProcess(id.pid).value_or(stray.process)));
  }
  return survivors;
}

}  // namespace rankrun
