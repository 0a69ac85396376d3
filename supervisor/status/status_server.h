#pragma once

#include "host/net/request_server.h"
#include "supervisor/nodes/surveyor.h"
#include "supervisor/status/job_status.h"

namespace rankrun {

// Answers `rankrun status`, `stacks` and `profile`, for all nodes, and takes orders.
class StatusServer {
 public:
  // Says what the job will do, or why it will not.
  using TakeOrder = std::function<Result<std::string>(const Order&)>;

  // It does nothing if it cannot listen there.
  StatusServer(EventLoop& loop, const std::string& socket_path, std::function<JobStatus()> status,
               TakeOrder take_order, Surveyor& surveyor);

 private:
  bool Answer(int socket_fd, std::string_view request, const RequestServer::Reply& reply);

  std::function<JobStatus()> status_;
  TakeOrder take_order_;
  Surveyor& surveyor_;
  std::optional<RequestServer> server_;
};

}  // namespace rankrun
