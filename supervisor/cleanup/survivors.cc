#include "supervisor/cleanup/survivors.h"

#include "host/process/holders.h"

namespace rankrun {

std::string DescribeSurvivor(const Process& process) {
  std::string text =
      fmt::format("{} outlasts SIGKILL in state {}", DescribeProcess(process), process.state);
  for (const int minor : GpuMinorsIn(FilesHeldBy(process.id.pid, false))) {
    text += fmt::format(" and holds the GPU /dev/nvidia{}", minor);
  }
  return text;
}

}  // namespace rankrun
