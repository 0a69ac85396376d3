#pragma once

#include <map>

#include "base/units.h"

namespace rankrun {

// A size, or a share of something that is known only later.
struct Amount {
  Bytes bytes = 0;
  double share = 0;

  explicit operator bool() const { return bytes > 0 || share > 0; }
  Bytes Of(Bytes whole) const {
    return share > 0 ? static_cast<Bytes>(share * static_cast<double>(whole)) : bytes;
  }
};

// A setting with a value for all local ranks and exceptions for some.
template <typename T>
struct PerRank {
  const T& operator[](int local_rank) const {
    const auto found = exceptions.find(local_rank);
    return found == exceptions.end() ? others : found->second;
  }
  T others{};
  std::map<int, T> exceptions;
};

}  // namespace rankrun
