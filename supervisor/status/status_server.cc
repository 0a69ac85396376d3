#include "supervisor/status/status_server.h"

#include <unistd.h>

#include "host/net/local_socket.h"

namespace rankrun {

StatusServer::StatusServer(EventLoop& loop, const std::string& socket_path,
                           const LocalStatus& status, ActivityMonitor& activity,
                           ClusterQuery& query)
    : status_(status), query_(query) {
  query.Offer(kStatusTopic,
              [&status](const ClusterQuery::Reply& reply) { reply(status.Now().ranks); });
  query.Offer("stacks", [&activity](const ClusterQuery::Reply& reply) {
    activity.GetStacks([reply](const auto& stacks) { reply(Encode(StacksOf(stacks))); });
  });
  Result<Fd> socket = socket_path.empty() ? Result<Fd>(Error()) : ListenLocally(socket_path);
  if (!socket) return;
  std::vector<Fd> sockets;
  sockets.push_back(std::move(*socket));
  server_.emplace(loop, std::move(sockets),
                  [this](int fd, std::string_view request, const auto& reply) {
                    return Answer(fd, request, reply);
                  });
}

bool StatusServer::Answer(int socket_fd, std::string_view request,
                          const RequestServer::Reply& reply) {
  if (!request.ends_with('\n')) return false;
  const uid_t peer = PeerOfLocal(socket_fd).uid;
  const bool is_allowed = peer == geteuid() || peer == 0;
  if (is_allowed && request == "stacks\n") {
    query_.Ask("stacks", 6s, [this, reply](const ClusterQuery::Answers& answers) {
      reply(Json(Json::Object{{"stacks", Joined<Json>(answers)},
                              {"silent_nodes", query_.CountSilent(answers)}})
                .Compact());
    });
  } else if (is_allowed && request == "status\n") {
    query_.Ask(kStatusTopic, 1500ms, [this, reply](const ClusterQuery::Answers& answers) {
      JobStatus job = status_.Now();
      job.ranks = Joined<Json>(answers);
      job.silent_nodes = query_.CountSilent(answers);
      reply(Encode(job).Compact());
    });
  } else {
    reply("");
  }
  return true;
}

}  // namespace rankrun
