#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "host/net.h"
#include "rendezvous/meeting.h"

namespace rankrun {

// With store_type=file: a file beside the endpoint's path that says where the job's hub is.
// Whoever holds its lock is the host, so a dead run's file misleads nobody.
class Signpost {
 public:
  // Error::number is EWOULDBLOCK if another launcher has it.
  static Result<Signpost> Claim(const MeetingSpec& spec);
  static std::vector<Address> Read(const MeetingSpec& spec);

  Signpost(Signpost&&) = default;
  ~Signpost();

  Status Point(const std::vector<std::string>& hosts, uint16_t port);

 private:
  Signpost(std::string path, Fd file) : path_(std::move(path)), file_(std::move(file)) {}

  std::string path_;
  Fd file_;
};

}  // namespace rankrun
