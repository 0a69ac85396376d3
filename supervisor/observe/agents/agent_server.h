#pragma once

#include "base/event_loop.h"
#include "host/process/process.h"
#include "supervisor/model/job_spec.h"
#include "supervisor/observe/agents/agent_messages.h"
#include "supervisor/observe/rank_table.h"

namespace rankrun {

// Talks to the agents in the job's Python processes, and keeps what they tell in `processes`.
class AgentServer {
 public:
  static constexpr const char* kSocket = "agents";

  // How to find an agent's process and socket, while it is connected.
  struct Contact {
    ProcessId id;
    int fd = 0;  // its own descriptor of the socket
    uint64_t inode = 0;
  };

  // These are called in the midst of reading, and must not call Drain.
  struct Handlers {
    std::function<void()> ranks_may_differ;
    std::function<void(const RenewalAnswer&)> renewal;
    std::function<void()> imports_noted;
    std::function<void()> out_of_descriptors;
    std::function<void(const PythonProcess&, const AgentMessage&)> for_profiler;
    std::function<void(int64_t python, const AgentMessage&)> for_debugging;
  };

  // Ranks that the command starts are told apart only if it is alone on its node.
  AgentServer(EventLoop& loop, const JobSpec& spec, PythonProcesses& processes, Handlers handlers)
      : loop_(loop),
        slots_(spec.ranks),
        watches_lone_ranks_(spec.hang_timeout > 0s),
        processes_(processes),
        handlers_(std::move(handlers)) {}

  Status Listen(const std::string& path);
  // `variables_of` gives those that a slot's first process has.
  void BeginAttempt(std::function<RankVariables(int slot)> variables_of);
  // Takes in all that has been written so far.
  void Drain();
  // The status of a process that a keeper has reaped.
  void NoteExit(pid_t pid, ExitStatus status);

  const std::vector<InnerRank>& inner_ranks() const { return inner_ranks_; }
  const std::map<int, Startup>& startups() const { return startups_; }  // by slot
  void Ask(int64_t number, const std::string& question);
  // If it waits for a batch, its loader workers are then asked too.
  void AskForStack(int64_t number);
  void NoteStack(int64_t number, std::vector<Frame> frames, StackProblem problem);
  std::optional<Contact> ContactOf(int64_t number) const;
  // What faulthandler has written since the last call.
  std::string TakeDump(int64_t number);

 private:
  struct Connection {
    Fd socket;
    std::unique_ptr<FdWatcher> watcher;
    AgentStream stream;
    Contact contact;
  };

  void AcceptAll();
  // Returns whether there may be more.
  bool Read(int64_t number);
  void Dispatch(PythonProcess& process, const AgentMessage& message);
  void FollowLoaders(PythonProcess& rank, const std::vector<Frame>& frames);
  void Greet(int64_t number, const AgentMessage& hello);
  void Close(int64_t number);
  void Forget();
  void FindRanks();

  EventLoop& loop_;
  int slots_;
  bool watches_lone_ranks_;
  PythonProcesses& processes_;
  Handlers handlers_;
  std::function<RankVariables(int)> variables_of_;

  Fd listener_;
  std::optional<FdWatcher> accepting_;
  Timer accept_again_{loop_, [this] { accepting_->WantInput(true); }};
  int64_t last_number_ = 0;
  std::map<int64_t, Connection> connections_;
  std::map<pid_t, int64_t> connected_pids_;

  std::map<int, Startup> startups_;

  bool ranks_may_differ_ = false;
  std::vector<InnerRank> inner_ranks_;
};

}  // namespace rankrun
