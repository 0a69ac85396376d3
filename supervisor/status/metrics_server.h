#pragma once

#include <list>

#include "base/console.h"
#include "host/net/request_server.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/status/job_status.h"

namespace rankrun {

// Serves /metrics and /health.
class MetricsServer {
 public:
  struct Sources {
    std::function<JobStatus()> status;
    std::function<bool()> has_failed;
  };

  MetricsServer(EventLoop& loop, Sources sources, Console& console)
      : loop_(loop), sources_(std::move(sources)), console_(console) {}

  Status Listen(const std::optional<ListenAddress>& metrics,
                const std::optional<ListenAddress>& health);

 private:
  Status Serve(const ListenAddress& address);
  bool Answer(std::string_view request, const RequestServer::Reply& reply) const;

  EventLoop& loop_;
  Sources sources_;
  Console& console_;
  std::list<RequestServer> servers_;
};

}  // namespace rankrun
