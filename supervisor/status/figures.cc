#include "supervisor/status/figures.h"

#include <algorithm>
#include <cmath>

#include "base/json_fields.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

using Facts = const RankFacts&;

Json IfSet(Bytes budget) { return budget > 0 ? Json(budget) : Json(); }

Json RankState(Facts rank) {
  if (!rank.of.is_running) return "exited";
  if (rank.sample.memory.processes == 0) return "starting";
  const char state = rank.sample.state;
  return state == 'R'                   ? "running"
         : state == 'D'                 ? "in-kernel"
         : state == 'T' || state == 't' ? "stopped"
                                        : "sleeping";
}

Json SecondsToLimit(Facts rank) {
  std::optional<double> least;
  for (const Outlook& outlook : {rank.ram, rank.vram.value_or(Outlook())}) {
    if (!outlook.room || outlook.bytes_per_second.value_or(0) <= 0) continue;
    const double seconds =
        static_cast<double>(std::max<Bytes>(*outlook.room, 0)) / *outlook.bytes_per_second;
    least = std::min(least.value_or(seconds), seconds);
  }
  return least;
}

// Only while it goes on.
Json Grows(Facts rank) {
  if (rank.vram_grows && rank.vram && rank.vram->bytes_per_second > 0)
    return Describe(*rank.vram_grows, Resource::kVram);
  return rank.ram_grows && rank.ram.bytes_per_second > 0 ? Describe(*rank.ram_grows, Resource::kRam)
                                                         : Json();
}

// clang-format off
constexpr Figure kFigures[] = {
    {"rank", [](Facts r) -> Json { return r.of.id.rank; }, {"RANK", 9, NumberCell}},
    {"local_rank", [](Facts r) -> Json { return r.of.id.local_rank; }},
    {"host", [](Facts r) -> Json { return r.of.id.host; }, {"HOST", 3, HostCell}},
    {"pid", [](Facts r) -> Json { return r.of.id.pid; }, {"PID", 2, NumberCell}},
    {"gpu", [](Facts r) -> Json { return r.gpu; }, {"GPU", 2, NumberCell}},
    {"state", RankState, {"STATE", 7, StateCell}},
    {"exit_code", [](Facts r) -> Json { return r.of.exit_code; }},
    {"processes", [](Facts r) -> Json { return r.sample.memory.processes; }, {"PROCS", 0, NumberCell},
     {"processes", "Processes in its tree."}},
    {"cpu_seconds", [](Facts r) -> Json { return ToSeconds(r.sample.cpu); }, {},
     {"cpu_seconds_total", "CPU time of its tree in this attempt."}},
    {"cpu_percent", [](Facts r) -> Json { return r.of.is_gone ? 0 : std::round(r.of.activity.cpu_share() * 100); },
     {"CPU", 6, PercentCell}},
    {"ram_bytes", [](Facts r) -> Json { return r.sample.memory.usage.total(); }, {"RAM", 8, RamCell},
     {"memory_bytes", "All that counts against --max-rss."}},
    {"own_bytes", [](Facts r) -> Json { return r.sample.memory.usage.own; }, {}, {}, &MemoryPoint::own},
    {"helper_bytes", [](Facts r) -> Json { return r.sample.memory.usage.helpers + r.sample.memory.usage.copied; }, {},
     {"helper_memory_bytes", "The part that its loaders and other helpers hold."}, &MemoryPoint::helpers},
    {"shared_bytes", [](Facts r) -> Json { return r.sample.memory.usage.shared; }, {"SHM", 1, SizeCell},
     {"shared_memory_bytes", "The part that is shared memory."}, &MemoryPoint::shared},
    {"ram_budget_bytes", [](Facts r) { return IfSet(r.ram.budget); }, {},
     {"memory_budget_bytes", "Its --max-rss."}, &MemoryPoint::ram_budget},
    {"vram_bytes", [](Facts r) { return r.vram ? Json(r.vram->used) : Json(); }, {"VRAM", 7, VramCell},
     {"gpu_memory_bytes", "Its memory on all GPUs."}, &MemoryPoint::vram},
    {"vram_budget_bytes", [](Facts r) { return IfSet(r.vram ? r.vram->budget : 0); }, {},
     {"gpu_memory_budget_bytes", "Its --max-vram."}, &MemoryPoint::vram_budget},
    {"trend_bytes_per_second", [](Facts r) -> Json { return r.ram.bytes_per_second; }, {"TREND", 5, TrendCell}},
    {"grows", Grows},
    {"loader_renewals", [](Facts r) -> Json { return r.loader_renewals; }, {},
     {"loader_renewals_total", "Its workers that were replaced at --renew-loaders-at."}},
    {"seconds_to_limit", SecondsToLimit, {"LIMIT", 5, TimeLeftCell},
     {"time_to_limit_seconds", "Until its memory meets a limit, while it grows."}},
    {"seconds_since_output", [](Facts r) -> Json { return ToSeconds(r.now - r.of.activity.output_at()); },
     {"QUIET", 4, TimeCell}, {"output_age_seconds", "Since its last output."}},
    {"steps", [](Facts r) -> Json { return r.steps.steps; }, {},
     {"steps_total", "Those that its optimizer has taken in this attempt."}},
    {"steps_per_second", [](Facts r) -> Json { return r.steps.steps_per_second; }},
    {"loader_seconds", [](Facts r) -> Json { return r.loader_seconds; }, {},
     {"loader_seconds_total", "For which it has waited for its loader, while its GPU had no work."}},
    {"loader_share", [](Facts r) -> Json { return r.steps.loader_share; }, {"LOADER", 5, DelayCell}},
    {"collectives", [](Facts r) { return r.pace ? Json(r.pace->total.collectives) : Json(); }, {},
     {"collectives_total", "Those that it has entered in this attempt."}},
    {"collectives_per_second", [](Facts r) { return r.pace ? Json(r.pace->lately.CollectivesPerSecond()) : Json(); },
     {"COLL", 3, RateCell}},
    {"wait_seconds", [](Facts r) { return r.pace ? Json(ToSeconds(r.pace->total.waited)) : Json(); }, {},
     {"wait_seconds_total", "For which it has waited for its peers, or its GPU has had work."}},
    {"delay_seconds", [](Facts r) { return r.pace ? Json(ToSeconds(r.pace->delay)) : Json(); }, {},
     {"delay_seconds_total", "For which the other ranks have waited for it."}},
    {"delay_share", [](Facts r) { return r.pace ? Json(r.pace->delay_share) : Json(); }, {"DELAY", 5, DelayCell}},
    {"recent_ram_bytes", [](Facts r) -> Json {
       return Json::Array(r.of.activity.recent_memory().begin(), r.of.activity.recent_memory().end()); }},
};
// clang-format on

}  // namespace

std::span<const Figure> AllFigures() { return kFigures; }

Json FiguresOf(const RankFacts& facts) {
  Json::Object figures;
  for (const Figure& figure : kFigures) figures.emplace_back(figure.key, figure.value(facts));
  return figures;
}

MemoryPoint MemoryPointOf(const Json& figures) {
  MemoryPoint point;
  for (const Figure& figure : kFigures) {
    if (figure.history != nullptr) point.*figure.history = Decoded<Bytes>(figures[figure.key]);
  }
  return point;
}

}  // namespace rankrun
