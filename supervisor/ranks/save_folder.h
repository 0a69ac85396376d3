#pragma once

// All that rankrun itself does under --checkpoint-dir. Any of it may wait for ever on the disk.

#include "supervisor/model/job_spec.h"
#include "supervisor/model/saves.h"

namespace rankrun {

// While no rank runs. Under --unattended, it puts back what a torn save has written over, and sets
// that aside. With --resume-args, it finds the last save.
Mending MendSaveFolder(const JobSpec& spec, const Saves& saves, bool has_succeeded = false);
void DropOldSaves(const std::string& folder, const std::vector<std::string>& paths);

}  // namespace rankrun
