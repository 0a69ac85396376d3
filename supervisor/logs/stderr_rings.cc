#include "supervisor/logs/stderr_rings.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "in_rank/journal/stderr_ring.h"

namespace rankrun {

StderrRings::StderrRings(int slots) {
  const auto size = static_cast<off_t>(slots * sizeof(StderrRing));
  // ulimit -f holds for a memory file too, and ends a process that goes past it.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < static_cast<rlim_t>(size)) return;
  file_.Reset(memfd_create("rankrun-stderr", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // A rank would die of SIGBUS if it shrank.
  if (ftruncate(file_.get(), size) != 0 || fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0)
    file_.Reset();
}

std::string StderrRings::Setting() const {
  struct stat file {};
  if (fstat(file_.get(), &file) != 0) return {};
  return fmt::format(",{},{}", file_.get(), file.st_ino);
}

int64_t StderrRings::TakeSteps(int slots) const {
  int64_t fewest = 0;
  for (int slot = 0; slot < slots; ++slot) {
    const auto place = static_cast<off_t>(slot * sizeof(StderrRing) + offsetof(StderrRing, steps));
    int64_t steps = 0;
    if (pread(file_.get(), &steps, sizeof steps, place) <= 0 || steps <= 0) continue;
    fewest = fewest > 0 ? std::min(fewest, steps) : steps;
    steps = 0;
    (void)!pwrite(file_.get(), &steps, sizeof steps, place);
  }
  return fewest;
}

StderrLines StderrRings::Read(int slot, Instant since) const {
  const auto start = static_cast<off_t>(slot * sizeof(StderrRing));
  uint64_t count = 0;
  if (pread(file_.get(), &count, sizeof count, start) <= 0) return {};
  std::vector<StderrCell> cells(std::min<uint64_t>(count, kStderrCells));
  if (pread(file_.get(), cells.data(), cells.size() * sizeof(StderrCell),
            start + static_cast<off_t>(offsetof(StderrRing, cells))) <= 0)
    return {};
  const Instant now = Clock::now();
  StderrLines lines;
  std::map<pid_t, size_t> unfinished;
  for (uint64_t at = count - cells.size(); at < count; ++at) {
    const StderrCell& cell = cells[at % kStderrCells];
    const Instant written_at =
        now - 1ms * static_cast<uint32_t>(now.time_since_epoch() / 1ms - cell.milliseconds);
    if (cell.number != static_cast<uint32_t>(at + 1) || written_at < since) continue;
    for (std::string_view text(cell.text, std::min<size_t>(cell.length, kStderrCellText));
         !text.empty();) {
      const size_t end = text.find_first_of("\r\n");
      const auto [line, is_new] = unfinished.try_emplace(cell.pid, lines.size());
      if (is_new) lines.push_back({cell.pid});
      lines[line->second].at = written_at;
      lines[line->second].text += text.substr(0, end);
      if (end == std::string_view::npos) break;
      unfinished.erase(line);
      text.remove_prefix(end + 1);
    }
  }
  return lines;
}

}  // namespace rankrun
