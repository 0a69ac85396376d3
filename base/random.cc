#include "base/random.h"

#include <fmt/format.h>

#include <random>
#include <string_view>

#include <sys/syscall.h>
#include <unistd.h>

namespace rankrun {

uint64_t RandomNumber() {
  uint64_t number = 0;
  if (syscall(SYS_getrandom, &number, sizeof number, 0) == sizeof number) return number;
  std::random_device device;
  return (uint64_t{device()} << 32) | device();
}

std::string RandomName(size_t length) {
  constexpr std::string_view kAlphabet = "abcdefghijklmnopqrstuvwxyz0123456789";
  constexpr size_t kLettersPerNumber = 10;
  std::string name;
  for (uint64_t bits = 0; name.size() < length; bits /= kAlphabet.size()) {
    if (name.size() % kLettersPerNumber == 0) bits = RandomNumber();
    name += kAlphabet[bits % kAlphabet.size()];
  }
  return name;
}

std::string RandomUuid() {
  const uint64_t high = RandomNumber();
  const uint64_t low = RandomNumber();
  return fmt::format("{:08x}-{:04x}-4{:03x}-{:04x}-{:012x}", high >> 32, (high >> 16) & 0xffff,
                     high & 0xfff, ((low >> 48) & 0x3fff) | 0x8000, low & 0xffffffffffff);
}

}  // namespace rankrun
