#pragma once

#include <set>
#include <string>

#include "base/result.h"

namespace rankrun {

// Moves the rest of the program into new PID, IPC and mount namespaces with an empty /dev/shm,
// all of which the kernel frees with their last process:
//
//   this process, outside: relays signals, and exits with the launcher's status
//   └─ init: relays signals, and kills the launcher if the one above dies
//      └─ the launcher: the only one in which this call returns successfully
//
// After the launcher's death, init waits for its children named `cleaner_name`.
// Call it before starting any thread.
Status Isolate(const std::set<int>& stop_signals, const std::string& cleaner_name);

}  // namespace rankrun
