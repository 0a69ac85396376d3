#include "base/sha256.h"

#include <array>
#include <bit>
#include <cstdint>

namespace rankrun {
namespace {

constexpr size_t kBlock = 64;
using State = std::array<uint32_t, 8>;

// The standard's constants: the first 32 bits after the point of the roots of the first primes.
template <size_t kCount>
constexpr std::array<uint32_t, kCount> RootsOfPrimes(int degree) {
  __extension__ using Wide = unsigned __int128;
  std::array<uint32_t, kCount> fractions{};
  for (uint64_t number = 2, found = 0; found < kCount; ++number) {
    uint64_t divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor < number) continue;
    uint64_t root = 0;
    for (uint64_t bit = uint64_t{1} << 36; bit != 0; bit >>= 1) {
      const Wide guess = root | bit;
      if (guess * guess * (degree == 3 ? guess : 1) <= Wide{number} << (32 * degree)) root |= bit;
    }
    fractions[found++] = static_cast<uint32_t>(root);
  }
  return fractions;
}

void Absorb(State& state, std::string_view block) {
  static constexpr std::array<uint32_t, 64> kRounds = RootsOfPrimes<64>(3);
  using std::rotr;
  std::array<uint32_t, 64> words{};
  for (size_t at = 0; at < kBlock; ++at) {
    words[at / 4] = words[at / 4] << 8 | static_cast<uint8_t>(block[at]);
  }
  for (size_t at = 16; at < words.size(); ++at) {
    const uint32_t early = words[at - 15];
    const uint32_t late = words[at - 2];
    words[at] = words[at - 16] + (rotr(early, 7) ^ rotr(early, 18) ^ early >> 3) + words[at - 7] +
                (rotr(late, 17) ^ rotr(late, 19) ^ late >> 10);
  }
  State work = state;
  for (size_t round = 0; round < words.size(); ++round) {
    const auto [a, b, c, d, e, f, g, h] = work;
    const uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                           kRounds[round] + words[round];
    const uint32_t second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (c & (a ^ b)));
    work = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t at = 0; at < state.size(); ++at) state[at] += work[at];
}

void AppendBigEndian(std::string& out, uint64_t number, int bytes) {
  while (bytes-- > 0) out += static_cast<char>(number >> (8 * bytes));
}

}  // namespace

std::string Sha256(std::string_view message) {
  static constexpr State kInitial = RootsOfPrimes<8>(2);
  std::string padded = std::string(message) + '\x80';
  padded.append((kBlock - (padded.size() + 8) % kBlock) % kBlock, '\0');
  AppendBigEndian(padded, message.size() * 8, 8);
  State state = kInitial;
  for (size_t at = 0; at < padded.size(); at += kBlock) {
    Absorb(state, std::string_view(padded).substr(at, kBlock));
  }
  std::string digest;
  for (const uint32_t word : state) AppendBigEndian(digest, word, 4);
  return digest;
}

std::string HmacSha256(std::string_view key, std::string_view message) {
  const auto masked_key = [&](char mask) {
    std::string block = key.size() > kBlock ? Sha256(key) : std::string(key);
    block.resize(kBlock);
    for (char& byte : block) byte ^= mask;
    return block;
  };
  return Sha256(masked_key('\x5c') + Sha256(masked_key('\x36').append(message)));
}

bool SameSecret(std::string_view a, std::string_view b) {
  if (a.size() != b.size()) return false;
  int difference = 0;
  for (size_t at = 0; at < a.size(); ++at) difference |= a[at] ^ b[at];
  return difference == 0;
}

std::string ToHex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string hex;
  for (const uint8_t byte : bytes) hex.append({kDigits[byte >> 4], kDigits[byte & 15]});
  return hex;
}

}  // namespace rankrun
