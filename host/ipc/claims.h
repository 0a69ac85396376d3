#pragma once

// The fallback for processes that run without the preloaded library.

#include <set>
#include <string>
#include <vector>

#include "host/process/process.h"
#include "in_rank/journal/journal_format.h"

namespace rankrun {

// Whether the library cannot be loaded into this program, because it is linked statically.
bool IsStaticProgram(const std::string& path);
// Those that record nothing: they are static, or their environment was emptied.
std::vector<ProcessId> WithoutJournal(const std::vector<Process>& processes,
                                      std::set<JournalNote>* reasons = nullptr);

// Journals the objects that name one of these processes as their creator and were born after it.
// The processes must be alive, or reaped only this moment, so that no later one had their pid.
void ClaimObjectsOf(const std::vector<ProcessId>& processes, const std::string& journal, int rank);

// The pid in a name for which BearsPid holds.
pid_t PidInName(std::string_view name);

}  // namespace rankrun
