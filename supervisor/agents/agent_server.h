#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "base/event_loop.h"
#include "host/process/process.h"
#include "supervisor/agents/agent_messages.h"
#include "supervisor/policy/inner_ranks.h"

namespace rankrun {

// Hears the agents in the job's Python processes, and knows which of those are ranks.
class AgentServer {
 public:
  static constexpr const char* kSocket = "agents";

  // How to find an agent's process and socket, while it is connected.
  struct Contact {
    ProcessId id;
    int fd = 0;  // its own descriptor of the socket
    uint64_t inode = 0;
  };

  // Ranks that the command starts are told apart only if it is alone on its node.
  AgentServer(EventLoop& loop, int slots, std::function<void()> on_news)
      : loop_(loop), slots_(slots), on_news_(std::move(on_news)) {}

  using Listener = std::function<void(const PythonProcess&, const AgentMessage&)>;

  Status Listen(const std::string& path);
  // It is called in the midst of reading, and must not call Drain.
  void AddListener(Listener listener) { listeners_.push_back(std::move(listener)); }
  // `variables_of` gives those that a slot's first process has.
  void BeginAttempt(std::function<RankVariables(int slot)> variables_of);
  // Takes in all that has been written so far.
  void Drain();
  // The status of a process that a keeper has reaped.
  void NoteExit(pid_t pid, ExitStatus status);

  bool has_turned_away() const { return has_turned_away_; }  // an agent, for lack of descriptors
  const PythonProcesses& processes() const { return processes_; }
  const std::vector<InnerRank>& inner_ranks() const { return inner_ranks_; }
  // The Python that is this slot's rank: the one with a group, or else the latest at the top.
  const PythonProcess* MainOf(int slot) const;
  // The loader workers of the process with that number.
  std::vector<int64_t> LoadersOf(int64_t rank) const;
  const std::map<int, Startup>& startups() const { return startups_; }  // by slot
  void Ask(int64_t number, const std::string& question);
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
  void Greet(int64_t number, const AgentMessage& hello);
  void Close(int64_t number);
  void Forget();
  void Announce();

  EventLoop& loop_;
  int slots_;
  std::function<void()> on_news_;
  std::function<RankVariables(int)> variables_of_;
  std::vector<Listener> listeners_;
  Fd listener_;
  std::optional<FdWatcher> accepting_;
  Timer accept_again_{loop_, [this] { accepting_->WantInput(true); }};
  int64_t last_number_ = 0;
  std::map<int64_t, Connection> connections_;
  std::map<pid_t, int64_t> connected_pids_;
  PythonProcesses processes_;
  std::map<int, Startup> startups_;
  bool has_turned_away_ = false;
  bool ranks_may_differ_ = false;
  std::vector<InnerRank> inner_ranks_;
};

}  // namespace rankrun
