#include "supervisor/status/metrics_server.h"

#include "base/http.h"
#include "host/net/net.h"
#include "supervisor/status/metrics.h"

namespace rankrun {

Status MetricsServer::Listen(const std::optional<ListenAddress>& metrics,
                             const std::optional<ListenAddress>& health) {
  if (const Status serving = metrics ? Serve(*metrics) : kOk; !serving)
    return Fail("--metrics-port: {}; choose another", serving.error().message);
  if (!health || (metrics && metrics->port == health->port)) return kOk;
  // The job is worth more than a health check that it only inherited.
  if (const Status serving = Serve(*health); !serving)
    console_.PrintMessage("TORCHELASTIC_HEALTH_CHECK_PORT is not served: " +
                          serving.error().message);
  return kOk;
}

Status MetricsServer::Serve(const ListenAddress& address) {
  RANKRUN_ASSIGN(Fd socket, rankrun::Listen(*Address::Parse(address.host, address.port)));
  if (address.port == 0) {
    console_.PrintMessage(
        fmt::format("metrics are at http://{}/metrics",
                    FormatEndpoint(address.host, Address::LocalOf(socket.get()).port())));
  }
  std::vector<Fd> sockets;
  sockets.push_back(std::move(socket));
  servers_.emplace_back(loop_, std::move(sockets),
                        [this](int /*fd*/, std::string_view request, const auto& reply) {
                          return Answer(request, reply);
                        });
  return kOk;
}

bool MetricsServer::Answer(std::string_view request, const RequestServer::Reply& reply) const {
  const Result<std::optional<HttpRequest>> parsed = ParseHttpRequest(request);
  if (parsed && !*parsed) return false;
  const HttpRequest asked = parsed ? **parsed : HttpRequest();
  const auto answer = [&](int status, const std::string& body,
                          const char* type = "text/plain; charset=utf-8") {
    reply(FormatHttpResponse(status, type, body, asked.method != "HEAD"));
  };
  if (asked.method != "GET" && asked.method != "HEAD") {
    answer(parsed ? 405 : 400, "use GET\n");
  } else if (asked.path == "/metrics") {
    answer(200, FormatMetrics(sources_.status()), "text/plain; version=0.0.4; charset=utf-8");
  } else if (asked.path == "/" || asked.path == "/health" || asked.path == "/healthz") {
    sources_.has_failed() ? answer(503, "failed\n") : answer(200, "ok\n");
  } else {
    answer(404, "there are /metrics and /health\n");
  }
  return true;
}

}  // namespace rankrun
