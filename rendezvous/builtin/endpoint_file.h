#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "host/net/net.h"
#include "rendezvous/transport.h"

namespace rankrun {

// With store_type=file: a file beside the endpoint's path that says where the job's hub is.
// Whoever holds its lock is the host, so a dead run's file misleads nobody.
class EndpointFile {
 public:
  // Error::number is EWOULDBLOCK if another launcher has it.
  static Result<EndpointFile> Claim(const RendezvousSpec& spec);
  static std::vector<Address> Read(const RendezvousSpec& spec);

  EndpointFile(EndpointFile&&) = default;
  ~EndpointFile();

  Status Point(const std::vector<std::string>& hosts, uint16_t port);

 private:
  EndpointFile(std::string path, Fd file) : path_(std::move(path)), file_(std::move(file)) {}

  std::string path_;
  Fd file_;
};

}  // namespace rankrun
