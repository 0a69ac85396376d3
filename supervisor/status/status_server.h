#pragma once

#include <optional>

#include "host/net/request_server.h"
#include "supervisor/nodes/cluster_query.h"
#include "supervisor/status/local_status.h"

namespace rankrun {

// Answers `rankrun status` and `rankrun stacks`, for all nodes.
class StatusServer {
 public:
  // With no path, it answers only the other nodes.
  StatusServer(EventLoop& loop, const std::string& socket_path, const LocalStatus& status,
               ActivityMonitor& activity, ClusterQuery& query);

 private:
  bool Answer(int socket_fd, std::string_view request, const RequestServer::Reply& reply);

  const LocalStatus& status_;
  ClusterQuery& query_;
  std::optional<RequestServer> server_;
};

}  // namespace rankrun
