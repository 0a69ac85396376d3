#include "host/process/holders.h"

#include "base/files.h"
#include "base/text.h"
#include "base/units.h"
#include "host/memory/mappings.h"
#include "host/process/process.h"

namespace rankrun {

std::vector<HeldFile> FilesHeldBy(pid_t pid, bool with_mappings) {
  std::vector<HeldFile> files;
  const auto add_link = [&](const std::string& link) {
    if (Result<std::string> target = ReadLink(link)) files.push_back({std::move(*target)});
  };
  add_link(ProcPath(pid, "cwd"));
  const std::string fds = ProcPath(pid, "fd/");
  for (const std::string& fd : ListFolder(fds)) add_link(fds + fd);
  if (!with_mappings) return files;
  const std::string maps = ReadFile(ProcPath(pid, "maps"), 64 * kMiB).value_or("");
  for (const std::string_view line : Split(maps, '\n')) {
    if (const auto mapping = ParseMappingLine(line); mapping && mapping->inode != 0) {
      files.push_back({std::string(mapping->path), mapping->device, mapping->inode});
    }
  }
  return files;
}

std::set<int> GpuMinorsIn(const std::vector<HeldFile>& files) {
  constexpr std::string_view kPrefix = "/dev/nvidia";
  std::set<int> minors;
  for (const HeldFile& file : files) {
    if (!file.path.starts_with(kPrefix)) continue;
    if (const auto minor = ToNumber<int>(file.path.substr(kPrefix.size()))) minors.insert(*minor);
  }
  return minors;
}

}  // namespace rankrun
