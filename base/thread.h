#pragma once

#include <functional>

#include "base/result.h"

namespace rankrun {

// On a detached thread, so `work` must own all that it uses. It fails when pids have run out.
Status StartThread(std::function<void()> work);

}  // namespace rankrun
