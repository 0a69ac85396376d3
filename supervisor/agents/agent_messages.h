#pragma once

// What an agent writes to its socket. A message is \1 KIND \3 KEY=VALUE \3 ... \2. All between
// messages is faulthandler's. Both ends are of one release, but any process of the user's can
// connect, so nothing is trusted.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "supervisor/policy/python_process.h"

namespace rankrun {

struct AgentMessage {
  std::string kind;
  std::map<std::string, std::string, std::less<>> facts;

  std::string Text(std::string_view key) const;
  // From 0 to a million, as ranks, ports and exit codes are.
  std::optional<int> Small(std::string_view key) const;
  int64_t Large(std::string_view key) const;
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
