#pragma once

#include <string>
#include <string_view>

namespace rankrun {

// As 32 raw bytes, from Mbed TLS.
std::string Sha256(std::string_view message);
std::string HmacSha256(std::string_view key, std::string_view message);

// Takes the same time wherever the two differ.
bool SameSecret(std::string_view a, std::string_view b);
std::string ToHex(std::string_view bytes);

}  // namespace rankrun
