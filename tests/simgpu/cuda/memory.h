#pragma once

#include "tests/simgpu/cuda/context.h"

// The host faults on a device address, as on a real GPU. The bytes are in a sparse file, so that
// they are not the rank's RAM, and the simulation reaches them through a second mapping.
namespace simgpu {

// Where the simulation reads and writes what is at `address`, which may be the host's.
char* Contents(const void* address);
// A range of device addresses that is charged to nobody.
char* ReserveAddresses(size_t bytes);

}  // namespace simgpu
