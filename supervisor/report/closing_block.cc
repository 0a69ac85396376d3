#include "supervisor/report/closing_block.h"

#include "base/text.h"

namespace rankrun {
namespace {

std::string DetailLine(std::string_view label, std::string_view text) {
  return fmt::format("\n  {:<8} {}", label, Printable(text));
}

std::string LeftLines(const Cleanup& cleanup) {
  constexpr size_t kMostLines = 6;
  const std::vector<std::string> left = cleanup.Left();
  std::string lines;
  for (size_t at = 0; at < std::min(left.size(), kMostLines); ++at)
    lines += DetailLine("left", left[at]);
  if (left.size() > kMostLines)
    lines += DetailLine("left", fmt::format("{} more", left.size() - kMostLines));
  return lines;
}

}  // namespace

std::string Summary(const Cleanup& cleanup) {
  const SweepResult& ipc = cleanup.ipc;
  std::vector<std::string> parts;
  if (cleanup.processes > 0) parts.push_back(Counted(cleanup.processes, "process"));
  if (ipc.semaphores > 0) parts.push_back(Counted(ipc.semaphores, "semaphore"));
  if (ipc.segments > 0) {
    parts.push_back(fmt::format("{} of shared memory in {}", FormatSize(ipc.bytes),
                                Counted(ipc.segments, "segment")));
  }
  if (ipc.folders > 0) parts.push_back(Counted(ipc.folders, "temp folder"));
  return Join(parts, ", ");
}

std::string CleanupLines(const Cleanup& cleanup) {
  const std::string summary = Summary(cleanup);
  return (summary.empty() ? "" : DetailLine("cleaned", summary)) + LeftLines(cleanup);
}

std::string Headline(const Account& cause) {
  std::string subject = "the job";
  if (cause.rank) {
    subject = cause.rank->is_command ? "the command" : fmt::format("rank {}", cause.rank->rank);
    std::vector<std::string> where;
    if (!cause.host.empty()) where.push_back(Printable(cause.host));
    if (cause.rank->pid != 0) where.push_back(fmt::format("pid {}", cause.rank->pid));
    if (!where.empty()) subject += fmt::format(" ({})", Join(where, ", "));
  }
  return fmt::format("{} {}{}", subject, cause.what,
                     cause.after ? " after " + FormatDuration(*cause.after) : "");
}

std::string ClosingBlock(const std::string& headline, const Account& cause,
                         const Cleanup& cleanup) {
  std::string block = headline;
  for (const Detail& detail : cause.details) block += DetailLine(detail.label, detail.text);
  block += CleanupLines(cleanup);
  if (cause.traceback.empty()) return block;
  for (const std::string_view line : Split(cause.traceback, '\n')) {
    block += line.empty() ? "\n" : "\n  " + Printable(line);
  }
  return block;
}

std::string LeftoverNotice(const Cleanup& cleanup, Duration linger) {
  if (cleanup.lingering.empty()) {
    return cleanup.Left().empty()
               ? ""
               : "the job finished, but not all could be cleaned up" + LeftLines(cleanup);
  }
  return fmt::format("the job finished, but {} still ran {} later (--linger)",
                     Counted(cleanup.processes, "process"), FormatDuration(linger)) +
         DetailLine("ended", JoinSome(cleanup.lingering, cleanup.processes, 8)) +
         DetailLine("hint",
                    "if one had work left, raise --linger; name a daemon that others share with "
                    "--leave-running") +
         LeftLines(cleanup);
}

}  // namespace rankrun
