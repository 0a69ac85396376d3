#include "supervisor/status/status_server.h"

#include <unistd.h>

#include "host/net/local_socket.h"

namespace rankrun {

StatusServer::StatusServer(EventLoop& loop, const std::string& socket_path,
                           std::function<JobStatus()> status, TakeOrder take_order,
                           Surveyor& surveyor)
    : status_(std::move(status)), take_order_(std::move(take_order)), surveyor_(surveyor) {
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
    surveyor_.Ask({Survey::Topic::kStacks}, 6s, [reply](const Survey& survey) {
      reply(Json(Json::Object{{"stacks", Encode(survey.Stacks())},
                              {"silent_nodes", survey.silent_nodes}})
                .Compact());
    });
  } else if (is_allowed && request == "status\n") {
    surveyor_.Ask({Survey::Topic::kFigures}, 1500ms, [this, reply](const Survey& survey) {
      JobStatus job = status_();
      job.ranks = survey.figures;
      job.silent_nodes = survey.silent_nodes;
      reply(Encode(job).Compact());
    });
  } else if (is_allowed && (request == "profile\n" || request == "profile stacks\n")) {
    const Survey question{.topic = Survey::Topic::kProfile, .with_stacks = request != "profile\n"};
    surveyor_.Ask(question, 1500ms,
                  [reply](const Survey& survey) { reply(Encode(survey.profiles).Compact()); });
  } else if (request == "restart\n" || request == "restart now\n" || request == "stop\n" ||
             request == "stop now\n") {
    const Result<std::string> plan =
        peer == geteuid() ? take_order_({request.starts_with("stop"), request.ends_with("now\n")})
                          : Fail("only the job's owner can restart or stop it");
    reply(Json(Json::Object{{plan ? "plan" : "refusal", plan ? *plan : plan.error().message}})
              .Compact());
  } else {
    reply("");
  }
  return true;
}

}  // namespace rankrun
