#include "supervisor/diagnose/log/phrase_finder.h"

#include <cstring>

#include <utility>

namespace rankrun {

namespace {

constexpr int kHashBits = 14;

size_t HashOfStart(const char* text) {
  uint64_t start = 0;
  std::memcpy(&start, text, sizeof start);
  return start * 0x9e3779b97f4a7c15 >> (64 - kHashBits);
}

}  // namespace

PhraseFinder::PhraseFinder(std::vector<std::string_view> phrases)
    : phrases_(std::move(phrases)), first_(1 << kHashBits, kNone), next_(phrases_.size(), kNone) {
  for (size_t at = 0; at < phrases_.size(); ++at) {
    if (phrases_[at].size() >= kShortest)
      next_[at] = std::exchange(first_[HashOfStart(phrases_[at].data())], at);
  }
}

PhraseFinder::Found PhraseFinder::Find(std::string_view text) const {
  Found found;
  const uint16_t* const first = first_.data();
  for (size_t at = 0; at + kShortest <= text.size(); ++at) {
    for (size_t one = first[HashOfStart(text.data() + at)]; one != kNone; one = next_[one]) {
      if (one < found.phrase && text.substr(at).starts_with(phrases_[one])) found = {one, at};
    }
  }
  return found;
}

}  // namespace rankrun
