#pragma once

#include "host/net/request_server.h"
#include "supervisor/nodes/surveyor.h"
#include "supervisor/status/job_status.h"

namespace rankrun {

// Answers `rankrun status` and `rankrun stacks`, for all nodes.
class StatusServer {
 public:
  // It does nothing if it cannot listen there.
  StatusServer(EventLoop& loop, const std::string& socket_path, std::function<JobStatus()> status,
               Surveyor& surveyor);

 private:
  bool Answer(int socket_fd, std::string_view request, const RequestServer::Reply& reply);

  std::function<JobStatus()> status_;
  Surveyor& surveyor_;
  std::optional<RequestServer> server_;
};

}  // namespace rankrun
