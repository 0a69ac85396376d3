#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/units.h"

namespace rankrun {

// etcd takes 1.5 MiB in one request, so longer mail goes in parts.
inline constexpr size_t kLongestWholeMail = 512 * kKiB;
inline constexpr size_t kLongestMail = 16 * kMiB;

std::vector<Json> SplitMail(int64_t letter, std::string_view json_text);

// One sender's parts, in any order. Those of a later letter replace an unfinished one.
class MailParts {
 public:
  std::optional<Json> Add(const Json& part);

 private:
  int64_t letter_ = -1;
  std::map<int, std::string> texts_;
};

}  // namespace rankrun
