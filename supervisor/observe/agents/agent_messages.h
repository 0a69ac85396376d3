#pragma once

// What an agent writes to its socket: a JSON text sequence (RFC 7464) of objects with a "kind". All
// between them is faulthandler's. Both ends are of one release, but any process of the user's can
// connect, so nothing is trusted.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "supervisor/model/python_process.h"

namespace rankrun {

struct AgentMessage {
  std::string kind;
  Json facts;

  bool Has(std::string_view key) const { return !facts[key].is_null(); }
  bool Is(std::string_view key) const { return facts[key].boolean() == true; }
  std::string Text(std::string_view key, size_t longest = std::string::npos) const;
  // From 0 to a million, as ranks, ports and exit codes are. A variable's text may spell it.
  std::optional<int> Small(std::string_view key) const;
  int64_t Large(std::string_view key) const;
  // The first objects of a list.
  std::vector<AgentMessage> Items(std::string_view key, size_t most) const;
};

class AgentStream {
 public:
  // A longer message is dropped, and of more other text only the end is kept.
  static constexpr size_t kLongest = 256 * kKiB;

  std::vector<AgentMessage> Take(std::string_view bytes);
  std::string& dumps() { return dumps_; }

 private:
  std::optional<std::string> open_;
  std::string dumps_;
};

// Adds what a message says to what is known of its process.
void Apply(const AgentMessage& message, Instant now, PythonProcess& process);
void Apply(const AgentMessage& message, Instant now, Startup& startup);
// Keeps both ends of a long one: the last frames matter most, but a huge message would push them
// out.
std::string ShortTraceback(std::string_view text);

}  // namespace rankrun
