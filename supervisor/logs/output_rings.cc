#include "supervisor/logs/output_rings.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>

namespace rankrun {

static_assert(offsetof(KeeperRings, printed) == kMiB);

namespace {

off_t PlaceOf(int slot, size_t offset) {
  return static_cast<off_t>(slot * sizeof(KeeperRings) + offset);
}

off_t PlaceOfPrinted(int slot, uint64_t cell) {
  return PlaceOf(slot, offsetof(KeeperRings, printed) + cell % kPrintedCells * sizeof(OutputCell));
}

}  // namespace

template <typename T>
T OutputRings::ReadAt(int slot, size_t offset) const {
  T value{};
  return pread(file_.get(), &value, sizeof value, PlaceOf(slot, offset)) > 0 ? value : T{};
}

OutputRings::OutputRings(int slots) {
  const auto size = PlaceOf(slots, 0);
  // ulimit -f holds for a memory file too, and ends a process that goes past it.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < static_cast<rlim_t>(size)) return;
  file_.Reset(memfd_create("rankrun-output", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // A rank would die of SIGBUS if it shrank.
  if (ftruncate(file_.get(), size) != 0 || fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0)
    file_.Reset();
}

std::string OutputRings::Setting() const {
  struct stat file {};
  if (fstat(file_.get(), &file) != 0) return {};
  return fmt::format(",{},{}", file_.get(), file.st_ino);
}

int64_t OutputRings::TakeSteps(int slots) const {
  int64_t fewest = 0;
  for (int slot = 0; slot < slots; ++slot) {
    auto steps = ReadAt<int64_t>(slot, offsetof(KeeperRings, steps));
    if (steps <= 0) continue;
    fewest = fewest > 0 ? std::min(fewest, steps) : steps;
    steps = 0;
    (void)!pwrite(file_.get(), &steps, sizeof steps, PlaceOf(slot, offsetof(KeeperRings, steps)));
  }
  return fewest;
}

StderrLines OutputRings::ReadErrors(int slot, Instant since) const {
  const auto count = ReadAt<uint64_t>(slot, offsetof(KeeperRings, error_count));
  std::vector<OutputCell> cells(std::min<uint64_t>(count, kErrorCells));
  if (pread(file_.get(), cells.data(), cells.size() * sizeof(OutputCell),
            PlaceOf(slot, offsetof(KeeperRings, errors))) <= 0)
    return {};
  const Instant now = Clock::now();
  StderrLines lines;
  std::map<pid_t, size_t> unfinished;
  for (uint64_t at = count - cells.size(); at < count; ++at) {
    const OutputCell& cell = cells[at % kErrorCells];
    const Instant written_at = TimeOf(cell, now);
    if (cell.number != static_cast<uint32_t>(at + 1) || written_at < since) continue;
    for (std::string_view text = TextOf(cell); !text.empty();) {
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

void OutputRings::NoteStreams(int slot, const PerStream<Fd>& streams, TerminalSize terminal,
                              bool are_kept) const {
  struct stat out {};
  struct stat err {};
  fstat(streams.out.get(), &out);
  fstat(streams.err.get(), &err);
  const GivenStreams given{{{out.st_dev, out.st_ino}, {err.st_dev, err.st_ino}},
                           static_cast<uint16_t>(terminal.columns),
                           static_cast<uint16_t>(terminal.rows),
                           are_kept ? 1U : 0U};
  (void)!pwrite(file_.get(), &given, sizeof given, PlaceOf(slot, offsetof(KeeperRings, given)));
}

uint64_t OutputRings::CountPrinted(int slot) const {
  return ReadAt<uint64_t>(slot, offsetof(KeeperRings, printed_count));
}

std::vector<OutputCell> OutputRings::ReadPrinted(int slot, uint64_t from, uint64_t to) const {
  std::vector<OutputCell> cells(std::min(to - from, kPrintedCells - from % kPrintedCells));
  (void)!pread(file_.get(), cells.data(), cells.size() * sizeof(OutputCell),
               PlaceOfPrinted(slot, from));
  return cells;
}

void OutputRings::ReleasePrinted(int slot, uint64_t from, uint64_t to) const {
  constexpr uint64_t kBlock = 64 * kKiB / sizeof(OutputCell);  // whole pages, of any size
  for (uint64_t at = from - from % kBlock; at + kBlock <= to; at += kBlock) {
    // Not where the writers are about to come round.
    if (CountPrinted(slot) - at < kPrintedCells / 2)
      fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, PlaceOfPrinted(slot, at),
                kBlock * sizeof(OutputCell));
  }
}

Instant TimeOf(const OutputCell& cell, Instant now) {
  // Whole, or two readings could swap the lines of one millisecond.
  return std::chrono::floor<std::chrono::milliseconds>(now) -
         1ms * static_cast<uint32_t>(now.time_since_epoch() / 1ms - cell.milliseconds);
}

}  // namespace rankrun
