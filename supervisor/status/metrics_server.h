#pragma once

#include <list>

#include "base/console.h"
#include "host/net/request_server.h"
#include "supervisor/job_spec.h"
#include "supervisor/status/local_status.h"

namespace rankrun {

// Serves /metrics and /health.
class MetricsServer {
 public:
  MetricsServer(EventLoop& loop, const LocalStatus& status, Console& console)
      : loop_(loop), status_(status), console_(console) {}

  Status Listen(const std::optional<ListenAddress>& metrics,
                const std::optional<ListenAddress>& health);

 private:
  Status Serve(const ListenAddress& address);
  bool Answer(std::string_view request, const RequestServer::Reply& reply) const;

  EventLoop& loop_;
  const LocalStatus& status_;
  Console& console_;
  std::list<RequestServer> servers_;
};

}  // namespace rankrun
