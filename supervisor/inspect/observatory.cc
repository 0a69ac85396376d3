#include "supervisor/inspect/observatory.h"

#include <unistd.h>

#include "base/http.h"
#include "base/text.h"
#include "host/local_socket.h"
#include "host/net.h"
#include "supervisor/inspect/metrics.h"

namespace rankrun {

Observatory::Observatory(const Parts& parts, std::function<void(Event)> on_event)
    : parts_(parts),
      monitor_(parts.spec, parts.job, parts.logs, parts.vram),
      dumper_(parts.loop, parts.job, parts.keepers, monitor_,
              [this](int rank) { return parts_.janitor.TracebackFile(rank) + ".stack"; }),
      hangs_(parts.loop, parts.spec, parts.job, parts.keepers, monitor_, dumper_, parts.survey,
             HangHandlers(std::move(on_event))) {
  parts.survey.Offer(
      "vitals", [this](const Survey::Reply& reply) { reply(Encode(monitor_.Vitals().ranks)); });
  parts.survey.Offer("stacks", [this](const Survey::Reply& reply) {
    dumper_.Dump([reply](const std::vector<RankStack>& stacks) { reply(Encode(stacks)); });
  });
}

HangWatch::Handlers Observatory::HangHandlers(std::function<void(Event)> on_event) {
  HangWatch::Handlers handlers;
  handlers.heartbeat_file_of = [this](int rank) { return parts_.janitor.HeartbeatFile(rank); };
  handlers.say = [this](const std::string& message) { parts_.console.Say(message); };
  handlers.hung = [this, on_event = std::move(on_event)](Cause cause, const std::string& stacks) {
    const std::string message =
        fmt::format("the job has hung; {} here:\n{}",
                    parts_.spec.has_ranks ? "its ranks are" : "the command is",
                    stacks.substr(0, stacks.size() - 1));
    parts_.console.Say(message);
    parts_.survey.Tell(message);
    if (parts_.recorder.is_on()) {
      const std::string path = parts_.logs.attempt_folder() + "/stacks.txt";
      parts_.recorder.AddFile(path, stacks);
      cause.details.push_back({"stacks", path});
    }
    on_event(event::Hung{std::move(cause)});
  };
  return handlers;
}

Status Observatory::Listen() {
  const JobSpec& spec = parts_.spec;
  if (spec.metrics) {
    if (const Status serving = ServeHttp(*spec.metrics); !serving) {
      return Fail("--metrics-port: {}; choose another", serving.error().message);
    }
  }
  // The job is worth more than a health check that it only inherited.
  if (spec.health && !(spec.metrics && spec.metrics->port == spec.health->port)) {
    if (const Status serving = ServeHttp(*spec.health); !serving) {
      parts_.console.Say("TORCHELASTIC_HEALTH_CHECK_PORT is not served: " +
                         serving.error().message);
    }
  }
  if (parts_.janitor.path().empty()) return kOk;
  if (Result<Fd> socket = ListenLocally(parts_.janitor.PathOf(kControlSocket))) {
    std::vector<Fd> sockets;
    sockets.push_back(std::move(*socket));
    servers_.emplace_back(parts_.loop, std::move(sockets),
                          [this](int fd, std::string_view request, const auto& reply) {
                            return AnswerOwner(fd, request, reply);
                          });
  }
  return kOk;
}

Status Observatory::ServeHttp(const ListenAddress& address) {
  RANKRUN_ASSIGN(Fd socket, rankrun::Listen(*Address::Parse(address.host, address.port)));
  if (address.port == 0) {
    parts_.console.Say(
        fmt::format("metrics are at http://{}/metrics",
                    FormatEndpoint(address.host, Address::LocalOf(socket.get()).port())));
  }
  std::vector<Fd> sockets;
  sockets.push_back(std::move(socket));
  servers_.emplace_back(parts_.loop, std::move(sockets),
                        [this](int /*fd*/, std::string_view request, const auto& reply) {
                          return AnswerHttp(request, reply);
                        });
  return kOk;
}

void Observatory::BeginAttempt() {
  monitor_.BeginAttempt();
  hangs_.BeginAttempt();
}

void Observatory::OnSamples(const std::map<int, RankSample>& samples) {
  monitor_.Add(samples);
  hangs_.LookForStragglers();
  const Job& job = parts_.job;
  if (parts_.recorder.is_on() && job.has_ranks_running() && !job.is_preflight())
    parts_.recorder.AddSample(monitor_.Vitals());
}

void Observatory::OnResumed() {
  monitor_.ForgetStillness();
  hangs_.StartAfresh();
}

bool Observatory::AnswerOwner(int socket_fd, std::string_view request,
                              const RequestServer::Reply& reply) {
  if (!request.ends_with('\n')) return false;
  const uid_t peer = PeerOfLocal(socket_fd).uid;
  const bool is_allowed = peer == geteuid() || peer == 0;
  if (is_allowed && request == "stacks\n") {
    parts_.survey.Ask("stacks", 6s, [this, reply](const Survey::Answers& answers) {
      reply(Json(Json::Object{
                     {"stacks", Encode(Joined<RankStack>(answers))},
                     {"silent_nodes", parts_.job.seat().nodes - static_cast<int>(answers.size())}})
                .Compact());
    });
  } else if (is_allowed && request == "status\n") {
    parts_.survey.Ask("vitals", 1500ms, [this, reply](const Survey::Answers& answers) {
      JobVitals job = monitor_.Vitals();
      job.ranks = Joined<RankVitals>(answers);
      job.silent_nodes = job.nodes - static_cast<int>(answers.size());
      reply(Encode(job).Compact());
    });
  } else {
    reply("");
  }
  return true;
}

bool Observatory::AnswerHttp(std::string_view request, const RequestServer::Reply& reply) const {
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
    answer(200, FormatMetrics(monitor_.Vitals()), "text/plain; version=0.0.4; charset=utf-8");
  } else if (asked.path == "/" || asked.path == "/health" || asked.path == "/healthz") {
    // A probe that failed during a restart would have the pod killed.
    const Job& job = parts_.job;
    const bool is_doomed = job.plan().findings.failure && !job.expects_restart();
    answer(is_doomed ? 503 : 200, is_doomed ? "failed\n" : "ok\n");
  } else {
    answer(404, "there are /metrics and /health\n");
  }
  return true;
}

}  // namespace rankrun
