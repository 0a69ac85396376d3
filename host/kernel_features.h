#pragma once

namespace rankrun {

// What every Linux from 4.18 on has, and a sandbox such as gVisor may lack. Each is tried once, and
// never guessed from a version.

// Whether /proc tells heaps from files, and divides a shared page among its users.
bool KernelDividesSharedPages();
bool KernelShowsSignalHandlers();
bool KernelListsChildren();
// Whether orphans can be made to fall to their keeper. Asking makes the caller a subreaper.
bool KernelHasSubreapers();
bool KernelListsSysvSegments();
bool KernelCountsTcpTraffic();

// Whether /proc is mounted so that it hides this user's processes once they are not dumpable.
bool ProcHidesOwnProcesses();

}  // namespace rankrun
