#pragma once

#include "supervisor/model/cause.h"

namespace rankrun {

// Why a rank has failed, as far as the facts show it.
Cause Explain(const FailureFacts& facts);
// Whether it is probably only a victim of another rank.
bool BlamesPeer(const FailureFacts& facts);

enum class Sigkill { kNone, kOfRank, kOfHelper };
// Whom the OOM killer would have ended, if that is what happened.
Sigkill SigkillIn(const FailureFacts& facts);

}  // namespace rankrun
