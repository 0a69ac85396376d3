#include "host/ipc/unrecorded.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "base/text.h"
#include "host/ipc/claims.h"
#include "host/ipc/sweep.h"

namespace rankrun {

namespace {

constexpr size_t kMostNamed = 8;
constexpr size_t kMostChecked = 1000;
constexpr Bytes kLargestJournalRead = 4 * kMiB;

const char* ReasonFor(JournalNote gap) {
  switch (gap) {
    case kNoteLibraryDropped:
      return "a program ran without rankrun's LD_PRELOAD";
    case kNoteUserChanged:
      return "a process changed its user";
    case kNoteStaticProgram:
      return "a static program ran";
    default:
      return "the journal could not be written (a full state folder, or ulimit)";
  }
}

// Every process with OpenMP makes a file of 1 KiB that it does not keep open, and that OpenMP
// replaces when it is stale. And the job's processes are gone, so a living creator is a neighbour.
bool IsNoLeakOfTheJob(const std::string& name) {
  return name.starts_with("__KMP_REGISTERED_LIB_") ||
         (BearsPid(name.c_str()) && PidExists(PidInName(name)));
}

std::vector<IpcObject> MadeSince(uint64_t time, bool by_anyone) {
  std::vector<IpcObject> objects;
  for (const std::string& name : ListFolder(SHM_FOLDER)) {
    const std::string path = SHM_FOLDER + name;
    const std::optional<FileFacts> file = StatFile(path);
    if (!file || !S_ISREG(file->mode) || file->born_by() < time || IsNoLeakOfTheJob(name) ||
        (!by_anyone && file->owner != geteuid()))
      continue;
    objects.push_back({name.starts_with("sem.") ? kIpcSemaphore : kIpcSharedMemory, path,
                       file->device, file->inode, file->birth});
  }
  for (const SysvSegment& segment : ListSysvSegments()) {
    if (segment.changed + kSecondInNanoseconds < time || (!by_anyone && segment.owner != geteuid()))
      continue;
    objects.push_back({kIpcSysvMemory, std::to_string(segment.key), OwnIpcNamespace(),
                       static_cast<uint64_t>(segment.id)});
  }
  std::ranges::sort(objects);
  return objects;
}

// By whether each is System V's, and its number. Other runs' journals prove what is theirs.
std::set<std::pair<bool, uint64_t>> RecordedByAnyRun(const std::string& state_folder) {
  std::set<std::pair<bool, uint64_t>> recorded;
  for (const std::string& name : ListFolder(state_folder)) {
    const std::string path = JournalPath(fmt::format("{}/{}", state_folder, name));
    if (StatFile(path).value_or(FileFacts{.allocated = INT64_MAX}).allocated > kLargestJournalRead)
      continue;
    Journal journal(path);
    journal.CatchUp();
    for (const auto& [object, rank] : journal.objects())
      recorded.emplace(object.is_sysv(), object.inode);
  }
  return recorded;
}

}  // namespace

std::optional<std::string> DescribeUnrecorded(Journal& journal, double began,
                                              const std::vector<std::string>& keep_patterns) {
  const std::set<JournalNote> gaps = journal.gaps();
  if (gaps.empty()) return std::nullopt;
  // Files are stamped in ticks.
  const std::vector<IpcObject> made =
      MadeSince(static_cast<uint64_t>((began - 0.01) * 1e9), gaps.contains(kNoteUserChanged));
  if (made.empty()) return std::nullopt;
  const auto recorded = RecordedByAnyRun(ParentOf(ParentOf(journal.path())));
  std::vector<std::string> names;
  UseCheck use;
  for (const IpcObject& object : made) {
    if (IsKept(object, keep_patterns) || recorded.contains({object.is_sysv(), object.inode}) ||
        (!object.is_sysv() && journal.Made(object.inode) == true) ||
        (names.size() < kMostChecked && use.UserOf(object)))
      continue;
    names.push_back(DescribeObject(object));
  }
  if (names.empty()) return std::nullopt;
  std::vector<std::string> reasons(gaps.size());
  std::ranges::transform(gaps, reasons.begin(), ReasonFor);
  return fmt::format("{} may be the job's; that cannot be proved, as {}",
                     JoinSome(names, names.size(), kMostNamed), Join(reasons, " and "));
}

}  // namespace rankrun
