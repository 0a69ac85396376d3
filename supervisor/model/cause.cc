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

Cause InterruptedBy(const Interrupted& stop, std::optional<Duration> after) {
  return {.kind = CauseKind::kInterrupted,
          .exit_code = ExitCodeForSignal(stop.signal),
          .after = after,
          .facts = {stop}};
}

}  // namespace rankrun
