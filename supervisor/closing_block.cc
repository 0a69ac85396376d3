#include "supervisor/closing_block.h"

#include "base/text.h"

namespace rankrun {
namespace {

std::string DetailLine(std::string_view label, std::string_view text) {
  return fmt::format("\n  {:<8} {}", label, Printable(text));
}

std::string SurvivorLines(const Cleanup& cleanup) {
  if (cleanup.survivors.empty()) return {};
  return DetailLine("left", JoinSome(cleanup.survivors, cleanup.survivors.size(), 8));
}

}  // namespace

std::string Headline(const Cause& cause, bool has_ranks, const std::string& host) {
  std::string subject = "the job";
  if (cause.local_rank) {
    subject = fmt::format(
        "{} ({}{})", has_ranks ? fmt::format("rank {}", *cause.local_rank) : "the command",
        Printable(host), cause.pid != 0 ? fmt::format(", pid {}", cause.pid) : "");
  }
  return fmt::format("{} {}{}", subject, cause.what,
                     cause.after ? " after " + FormatDuration(*cause.after) : "");
}

std::string ClosingBlock(const std::string& headline, const Cause& cause, const Cleanup& cleanup) {
  std::string block = headline;
  for (const Detail& detail : cause.details) block += DetailLine(detail.label, detail.text);
  if (cleanup.processes > 0) block += DetailLine("cleaned", Counted(cleanup.processes, "process"));
  block += SurvivorLines(cleanup);
  if (cause.traceback.empty()) return block;
  for (const std::string_view line : Split(cause.traceback, '\n')) {
    block += line.empty() ? "\n" : "\n  " + Printable(line);
  }
  return block;
}

std::string LeftoverNotice(const Cleanup& cleanup, Duration linger) {
  if (cleanup.stragglers.empty() && cleanup.survivors.empty()) return {};
  return fmt::format("the job finished, but {} still ran {} later (--linger)",
                     Counted(cleanup.processes, "process"), FormatDuration(linger)) +
         DetailLine("ended", JoinSome(cleanup.stragglers, cleanup.processes, 8)) +
         SurvivorLines(cleanup);
}

}  // namespace rankrun
