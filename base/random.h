#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace rankrun {

uint64_t RandomNumber();
// Lower-case letters and digits.
std::string RandomName(size_t length);
// A version 4 UUID.
std::string RandomUuid();

}  // namespace rankrun
