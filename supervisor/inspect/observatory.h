#pragma once

#include <functional>
#include <list>
#include <string>

#include "host/request_server.h"
#include "supervisor/cleanup/janitor.h"
#include "supervisor/inspect/hang_watch.h"
#include "supervisor/inspect/recorder.h"

namespace rankrun {

// All that looks into the running job: status, stacks, hangs, metrics and the memory history.
class Observatory {
 public:
  struct Parts {
    EventLoop& loop;
    const JobSpec& spec;
    const Job& job;
    Console& console;
    const Janitor& janitor;
    const KeeperPool& keepers;
    const RankLogs& logs;
    const VramWatch& vram;
    Survey& survey;
    Recorder& recorder;
  };

  Observatory(const Parts& parts, std::function<void(Event)> on_event);

  Status Listen();
  void BeginAttempt();
  void OnSamples(const std::map<int, RankSample>& samples);
  void OnResumed();

 private:
  HangWatch::Handlers HangHandlers(std::function<void(Event)> on_event);
  bool AnswerOwner(int socket_fd, std::string_view request, const RequestServer::Reply& reply);
  bool AnswerHttp(std::string_view request, const RequestServer::Reply& reply) const;
  Status ServeHttp(const ListenAddress& address);

  Parts parts_;
  Monitor monitor_;
  StackDumper dumper_;
  HangWatch hangs_;
  std::list<RequestServer> servers_;
};

}  // namespace rankrun
