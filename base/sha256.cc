#include "base/sha256.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mbedtls/md.h>

#include <new>

extern "C" {  // which this header does not say itself
#include <mbedtls/constant_time.h>
}

namespace rankrun {

namespace {

constexpr size_t kDigestSize = 32;

const mbedtls_md_info_t* Algorithm() { return mbedtls_md_info_from_type(MBEDTLS_MD_SHA256); }

const unsigned char* BytesOf(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

// `compute` can fail only for lack of memory.
std::string Digest(const auto& compute) {
  std::string digest(kDigestSize, '\0');
  if (compute(reinterpret_cast<unsigned char*>(digest.data())) != 0) throw std::bad_alloc();
  return digest;
}

}  // namespace

std::string Sha256(std::string_view message) {
  return Digest([&](unsigned char* digest) {
    return mbedtls_md(Algorithm(), BytesOf(message), message.size(), digest);
  });
}

std::string HmacSha256(std::string_view key, std::string_view message) {
  return Digest([&](unsigned char* digest) {
    return mbedtls_md_hmac(Algorithm(), BytesOf(key), key.size(), BytesOf(message), message.size(),
                           digest);
  });
}

bool SameSecret(std::string_view a, std::string_view b) {
  return a.size() == b.size() && mbedtls_ct_memcmp(a.data(), b.data(), a.size()) == 0;
}

std::string ToHex(std::string_view bytes) {
  return fmt::format("{:02x}", fmt::join(BytesOf(bytes), BytesOf(bytes) + bytes.size(), ""));
}

}  // namespace rankrun
