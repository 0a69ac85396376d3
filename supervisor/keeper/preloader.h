#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/console.h"
#include "base/event_loop.h"
#include "host/process/process.h"
#include "host/process/process_tag.h"
#include "supervisor/keeper/channel.h"
#include "supervisor/keeper/rank_command.h"

namespace rankrun {

// The launcher's side of python/warm_start.py, which has imported the modules of --preload.
class Preloader {
 public:
  Preloader(EventLoop& loop, const JobSpec& spec, Console& console)
      : loop_(loop), spec_(spec), console_(console) {}
  ~Preloader() { Stop(); }

  // Descriptors that ranks inherit.
  void PassOn(std::vector<int> fds) { fds_for_ranks_ = std::move(fds); }
  // `command` is a rank's, without its own variables. `then` hears when ranks can start, warm or
  // not; an error is a module that does not exist.
  void Start(const RankCommand& command, std::optional<ProcessTag> tag,
             std::function<void(const Status&)> then);
  // A new keeper on this socket, which has a rank waiting for its command. Nothing if that has
  // failed, and ranks start cold from now on.
  std::optional<ProcessId> ForkKeeper(int socket_fd);
  // Has it import the safe ones of the modules in that file too, once, and again after an edit or
  // an upgrade. Ranks start cold meanwhile.
  void Learn(const std::string& path);
  void Stop();
  bool is_warm() const { return channel_ && !ready_ && has_imports_; }
  void BeginAttempt();
  // In this attempt.
  bool has_forked_learnt_ranks() const { return has_forked_learnt_ranks_; }
  pid_t pid() const { return id_.pid; }

 private:
  Status Spawn();
  // `then` gets "ready", "unchanged", "outdated", "missing" or "cold", and the words after it.
  void AwaitImports(std::function<void(const std::string&, const std::string&)> then);
  std::string ReadAnswer();
  void GoCold(const std::string& why);

  EventLoop& loop_;
  const JobSpec& spec_;
  Console& console_;
  std::vector<int> fds_for_ranks_;
  RankCommand command_;
  std::optional<ProcessTag> tag_;
  ProcessId id_;
  Fd own_program_;
  std::optional<Channel> channel_;
  std::optional<FdWatcher> ready_;

  bool has_learnt_ = false;
  bool has_forked_learnt_ranks_ = false;
  bool has_imports_ = false;  // until then, a fork would only be a less faithful start
};

}  // namespace rankrun
