#pragma once

#include <string>
#include <string_view>

namespace rankrun {

// FIPS 180-4 and RFC 2104, as 32 raw bytes. They are here so that a token needs no libcrypto.
std::string Sha256(std::string_view message);
std::string HmacSha256(std::string_view key, std::string_view message);

// Takes the same time wherever the two differ.
bool SameSecret(std::string_view a, std::string_view b);
std::string ToHex(std::string_view bytes);

}  // namespace rankrun
