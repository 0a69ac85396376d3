#include "supervisor/model/cause.h"

#include "base/exit_codes.h"

namespace rankrun {

bool IsMemoryKill(CauseKind kind) {
  return kind == CauseKind::kRssBudget || kind == CauseKind::kVramBudget ||
         kind == CauseKind::kNodeMemory || kind == CauseKind::kOom;
}

bool Cause::operator==(const Cause& other) const { return Encode(*this) == Encode(other); }

Json Encode(const Cause& cause) { return Encode<Cause>(cause); }

void Decode(const Json& json, Cause& cause) { Decode<Cause>(json, cause); }

FailureClass ClassOf(const Cause& cause) {
  using enum FailureClass;
  if (const auto* gpu = cause.Find<RanksGpu>(); gpu != nullptr && gpu->has_failed()) return kNode;
  const auto* shm = cause.Find<ShmUse>();
  const auto* stop = cause.Find<LogStop>();
  if (IsMemoryKill(cause.kind) || (shm != nullptr && shm->ran_out) ||
      (stop != nullptr && stop->kind == LogStop::Kind::kTimeLimit))
    return kResources;
  if (cause.Find<UnreachablePeer>() != nullptr) return kNetwork;
  if (const auto* group = cause.Find<GroupProblem>()) {
    using enum GroupProblem::Kind;
    return group->peer || group->kind == kStoreUnreachable              ? kNetwork
           : group->kind == kUnexplained || group->kind == kAbsentRanks ? kUnknown
                                                                        : kCode;
  }
  if (cause.Find<SharedFile>() != nullptr || cause.Find<EarlyExit>() != nullptr) return kCode;
  const auto* recognised = cause.Find<Recognised>();
  const KnownFailure* row = recognised != nullptr ? KnownFailureNamed(recognised->name) : nullptr;
  return row != nullptr ? row->of : kUnknown;
}

Duration TimeHungIn(const Cause& cause) {
  const auto* standstill = cause.Find<Standstill>();
  const auto* timeout = cause.Find<HangTimeout>();
  return std::max(standstill != nullptr ? standstill->waited : 0s,
                  timeout != nullptr && !timeout->is_early ? timeout->timeout : 0s);
}

Cause InterruptedBy(const Interrupted& stop, std::optional<Duration> after) {
  return {.kind = CauseKind::kInterrupted,
          .exit_code = ExitCodeForSignal(stop.signal),
          .after = after,
          .facts = {stop}};
}

}  // namespace rankrun
