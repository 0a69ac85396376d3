#pragma once

#include <functional>

#include "base/result.h"
#include "base/units.h"

namespace rankrun {

// On a detached thread, so `work` must own all that it uses. It fails when pids have run out.
Status StartThread(std::function<void()> work);

// The measure of what looking costs. Wall time would make a busy machine space the looks out.
Duration ThreadCpuTime();

}  // namespace rankrun
