#pragma once

// Which Python processes are ranks, and which of them failed first. Pure.

#include <map>
#include <optional>
#include <vector>

#include "supervisor/policy/events.h"
#include "supervisor/policy/python_process.h"

namespace rankrun {

using PythonProcesses = std::map<int64_t, PythonProcess>;

inline constexpr size_t kMostInnerRanks = 256;

// Whether its variables, mp.spawn or a process group have given it a rank.
bool MayBeRank(const PythonProcess& process);
// By rank. None if the command is its own only rank. Those that have ended stay until replaced.
std::vector<InnerRank> FindInnerRanks(const PythonProcesses& processes);

// What the agents know of the failure of the command or rank whose first process was `leader`.
Evidence EvidenceOf(const PythonProcesses& processes, const std::vector<InnerRank>& inner,
                    pid_t leader, const event::RankExited& exited);

}  // namespace rankrun
