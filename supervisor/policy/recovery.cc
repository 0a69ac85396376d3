#include "supervisor/policy/recovery.h"

#include "base/text.h"
#include "supervisor/diagnose/saves/names.h"

namespace rankrun {

namespace {

constexpr Bytes kLeastRoom = 1 * kMiB;
constexpr int kMostEchoes = 20;

bool IsFurther(const Reach& reach, const Reach& furthest, bool has_saves) {
  // Peers run a step or so ahead of a rank that fails, and a GPU reports a fault late.
  if (reach.steps > 0) return reach.steps > furthest.steps + 1 + furthest.steps / 50;
  // Without steps there is only the time, and imports alone can take twice as long.
  return furthest.steps == 0 && !has_saves && reach.lasted > 2 * furthest.lasted + 5s;
}

// A job that starts from step 0 in a new folder each time saves too, and gets nowhere.
bool HasNewSave(const AttemptSummary& summary, const Lessons& lessons) {
  if (summary.saves.count <= lessons.saves) return false;
  if (summary.resumption != Resumption::kNone) return summary.resumption != Resumption::kBehind;
  return lessons.save_name.empty() || summary.saves.name == lessons.save_name ||
         NumbersIn(LastPartOf(summary.saves.name)) > NumbersIn(LastPartOf(lessons.save_name));
}

// A job may write the save that it has resumed from again, above all as it fails.
bool IsEcho(const AttemptSummary& summary, Lessons& lessons) {
  const bool is_alike =
      std::abs(summary.steps - std::exchange(lessons.last_steps, summary.steps)) <= 1 &&
      summary.saves.count == lessons.saves + 1;
  lessons.echoes = is_alike && summary.saves.name == lessons.save_name ? lessons.echoes + 1 : 0;
  return (is_alike && summary.has_saved_on_error) || lessons.echoes > kMostEchoes;
}

const KnownFailure* RowOf(const Cause& cause) {
  const auto* recognised = cause.Find<Recognised>();
  return recognised != nullptr ? KnownFailureNamed(recognised->name) : nullptr;
}

bool IsKernelBug(const Cause& cause) {
  const KnownFailure* row = RowOf(cause);
  const FailureClass of = ClassOf(cause);
  return row != nullptr && row->role == KnownFailure::Role::kGpuFault &&
         (of == FailureClass::kCode || of == FailureClass::kData);
}

std::optional<Blockage> BlockageOf(const Cause& cause, const Saves& saves) {
  if (!cause.rank) return std::nullopt;
  const int node = cause.rank->node;
  const KnownFailure* row = RowOf(cause);
  const std::string_view name = row != nullptr ? row->name : "";
  if (const auto* write = cause.Find<FailedWrite>();
      write != nullptr && (write->error != FailedWrite::Error::kUnknown || write->looks_full()) &&
      !write->mount.empty()) {
    // The disk's figures do not show a quota.
    return Blockage{node,
                    write->mount,
                    {},
                    std::clamp(saves.bytes, kLeastRoom, std::max(write->size / 2, kLeastRoom)),
                    write->error == FailedWrite::Error::kQuota};
  }
  if (name == "disk_full" || name == "disk_quota") return Blockage{node, ".", {}, kLeastRoom, true};
  if (const auto* oom = cause.Find<CudaOom>();
      oom != nullptr &&
      (oom->kind == CudaOom::Kind::kOutsiders || oom->kind == CudaOom::Kind::kUnnamedOthers))
    return Blockage{node, "", oom->message.gpu, oom->held / 2};
  return name == "gpu_busy" ? std::optional(Blockage{node}) : std::nullopt;
}

std::string DescribeWait(const Blockage& blockage, const Cause& cause) {
  const std::string host = Printable(cause.rank.value_or(RankId()).host);
  return fmt::format(
      "once {}, or else in {}",
      blockage.disk.empty()
          ? fmt::format("others have freed the GPU on {}", host)
          : fmt::format("{} on {} has {}",
                        blockage.disk == "." ? "the disk" : Printable(blockage.disk), host,
                        blockage.needs_change ? "more room" : FormatSize(blockage.bytes) + " free"),
      FormatDuration(kLongestBlockage));
}

Remedy RemedyForRepeat(const Rules& rules, const Cause& cause, const AttemptSummary& summary,
                       Lessons& lessons) {
  const bool may_block = IsKernelBug(cause) && !rules.has_own_launch_blocking;
  if (may_block && summary.lasted <= kSoonEnoughToBlock) {
    lessons.blocks_launches = true;
    return {.change = "with CUDA_LAUNCH_BLOCKING=1 to find the true line, as this came twice"};
  }
  return {fmt::format("the same error came twice with no progress between, and would come again{}",
                      may_block ? "; it comes too late to look for with CUDA_LAUNCH_BLOCKING=1"
                      : rules.waits_for_saves || summary.steps == 0
                          ? ""
                          : "; if the job did resume from a save, add --checkpoint-dir")};
}

}  // namespace

bool NoteProgress(const AttemptSummary& summary, Counters& counters) {
  Lessons& lessons = counters.lessons;
  Reach reach{summary.steps, summary.lasted - std::min(summary.lasted, summary.hung)};
  const bool is_echo = IsEcho(summary, lessons);
  const bool has_saved = !is_echo && HasNewSave(summary, lessons);
  const bool has_progressed =
      has_saved || (!is_echo && IsFurther(reach, lessons.furthest, lessons.saves > 0));
  if (has_saved) {
    reach.steps = std::max<int64_t>(reach.steps - summary.saves.steps, 0);
    lessons.save_name = summary.saves.name;
    lessons.blocks_launches = false;
  }
  lessons.saves = summary.saves.count;
  if (!has_progressed) return false;
  lessons.furthest = reach;
  lessons.forgiven = counters.restarts;
  lessons.error.clear();
  counters.quick_failures = 0;
  return true;
}

std::optional<Bytes> HeldByOthers(const Blockage& blockage, const DriverSample& sample) {
  std::optional<Bytes> held;
  for (const GpuSample& gpu : sample.gpus) {
    if (blockage.gpu ? !gpu.is_visible || gpu.ordinal != blockage.gpu : !gpu.is_of_job) continue;
    // In a container the driver may list nobody, and on an idle GPU it counts its own.
    held = std::max(held.value_or(0), gpu.users.empty() && gpu.used.value_or(0) < kIdleGpu
                                          ? 0
                                          : std::max<Bytes>(gpu.used.value_or(0), 1));
  }
  return held;
}

bool HasCleared(const Blockage& blockage, Bytes first, Bytes now) {
  if (blockage.disk.empty())
    return now <= blockage.bytes && (!blockage.needs_change || now < first || now == 0);
  return now >= blockage.bytes && (!blockage.needs_change || now >= first + blockage.bytes);
}

std::string LastingErrorOf(const Cause& cause) {
  // It is noticed at any later line.
  if (IsKernelBug(cause)) return std::string(RowOf(cause)->name);
  if (const auto* hang = cause.Find<HangTimeout>(); hang != nullptr && hang->is_early)
    return "a wait that can never end";
  const FailureClass of = ClassOf(cause);
  const bool is_programs = of == FailureClass::kCode || of == FailureClass::kData ||
                           (of == FailureClass::kUnknown && RowOf(cause) == nullptr) ||
                           cause.Find<CudaOom>() != nullptr;
  if (!is_programs || cause.blames_peer || cause.kind > CauseKind::kSignal) return {};
  const std::string place = PlaceIn(cause.traceback);
  const auto* recognised = cause.Find<Recognised>();
  if (place.empty() && recognised == nullptr) return {};
  return fmt::format("{} {}", place,
                     WithoutNumbers(place.empty() ? recognised->name + recognised->line
                                                  : ErrorLineOf(cause.traceback)));
}

Remedy RemedyFor(const Rules& rules, const Cause& cause, const AttemptSummary& summary,
                 Lessons& lessons) {
  if (std::exchange(lessons.blocks_launches, false) && IsKernelBug(cause))
    return {"this fault keeps coming; this attempt had CUDA_LAUNCH_BLOCKING=1 to find its line"};
  if (std::optional<Blockage> blockage = BlockageOf(cause, summary.saves)) {
    const std::string error = "blocked " + blockage->disk;
    blockage->needs_change |= std::exchange(lessons.error, error) == error;
    return {.change = DescribeWait(*blockage, cause), .blockage = blockage};
  }
  if (const auto* standstill = cause.Find<Standstill>();
      standstill != nullptr && standstill->reason == Standstill::Reason::kAllHaveIssued &&
      !standstill->lacks_recorder && !rules.has_own_nccl_timing &&
      !std::exchange(lessons.times_nccl, true))
    return {.change =
                "with TORCH_NCCL_ENABLE_TIMING=1 from now on, to name the GPU of such a hang"};
  if (const KnownFailure* row = RowOf(cause); ClassOf(cause) == FailureClass::kNetwork ||
                                              (row != nullptr && row->name == "file_system_fault"))
    return {.awaits_outage = true};
  // What has failed on bad hardware says nothing of the code.
  const std::string error = summary.moves.empty() ? LastingErrorOf(cause) : "";
  if (error.empty() || std::exchange(lessons.error, error) != error) return {};
  return RemedyForRepeat(rules, cause, summary, lessons);
}

}  // namespace rankrun
