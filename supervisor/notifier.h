#pragma once

#include "base/console.h"
#include "base/event_loop.h"
#include "host/process/side_command.h"
#include "signals/reaper.h"
#include "supervisor/report/notification.h"

namespace rankrun {

// Runs the command of --notify, which the job never waits for.
class Notifier {
 public:
  static constexpr Duration kPatience = 1min;
  // Once all else is done. Nothing may outlive the launcher.
  static constexpr Duration kPatienceAtEnd = 5s;

  Notifier(EventLoop& loop, const JobSpec& spec, Console& console)
      : loop_(loop), spec_(spec), console_(console) {}

  void Send(const Notification& news);
  void NoteExit(pid_t pid, ExitStatus status);
  void Hurry(Duration patience);
  bool is_idle() const { return running_.empty(); }
  // Whether that child of the launcher's comes from a command of this one.
  bool Owns(pid_t pid) const;

 private:
  struct Running {
    SideCommand command;
    Instant give_up_at;
  };

  void KillOverdue();

  EventLoop& loop_;
  const JobSpec& spec_;
  Console& console_;
  NotificationLimit limit_;
  int skipped_ = 0;
  std::map<pid_t, Running> running_;
  Timer overdue_{loop_, [this] { KillOverdue(); }};
};

// For a job that could not begin.
void NotifyOfError(const JobSpec& spec, int exit_code, const std::string& error);

}  // namespace rankrun
