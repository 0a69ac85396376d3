#pragma once

#include <functional>
#include <vector>

#include "host/process/process.h"

namespace rankrun {

// The top processes of a tree. It is asked again on each pass, as orphans keep arriving there.
using FindRoots = std::function<std::vector<Process>()>;

// Stops every process of a tree with SIGSTOP and returns the living ones, parents first. A tree
// that stands still cannot fork, exit or change pids between being listed and being signalled.
// It gives up waiting for processes that are stuck in the kernel.
std::vector<Process> Freeze(const FindRoots& find_roots, const Exclusion& excluded = {});

void Thaw(const std::vector<Process>& frozen);

// Children go first: a stopped process group that loses its parent is sent SIGHUP by the kernel,
// and a hidden process is known only through its parent.
void SignalEach(const std::vector<Process>& processes, int signal);

// Freezes a tree and kills it. Returns what it found. The caller repeats this until it is empty.
std::vector<Process> KillTree(const FindRoots& find_roots, const Exclusion& excluded = {});

// The processes nearest to `leader`, itself included, that have a handler for the signal. Those
// that have left its line of descent come last. `tree` is in the order of WithDescendants. Where
// the kernel shows no handlers, all but shells and the like are taken to have one.
std::vector<Process> TopmostHandlers(const std::vector<Process>& tree, pid_t leader, int signal);

}  // namespace rankrun
