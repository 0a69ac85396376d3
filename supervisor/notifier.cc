#include "supervisor/notifier.h"

#include <unistd.h>

#include "base/text.h"
#include "host/net/net.h"
#include "host/process/spawn.h"

namespace rankrun {

namespace {

Result<SideCommand> StartNotifying(const JobSpec& spec, const Notification& news, int skipped) {
  std::string text = fmt::format("rankrun: {}\n", news.block);
  if (skipped > 0)
    text += fmt::format("({} before this one not sent, to limit their rate)\n",
                        Counted(skipped, "notification"));
  return SideCommand::Start(spec.notify_command, VariablesOf(news, spec, HostName(), skipped),
                            text);
}

}  // namespace

void Notifier::Send(const Notification& news) {
  if (spec_.notify_command.empty()) return;
  if (!news.exit_code && !limit_.Admits(Clock::now())) return (void)++skipped_;
  Result<SideCommand> command = StartNotifying(spec_, news, std::exchange(skipped_, 0));
  if (!command)
    return console_.PrintMessage("--notify could not be run: " + command.error().message);
  const pid_t pid = command->id().pid;
  running_.emplace(pid, Running{std::move(*command), Clock::now() + kPatience});
  KillOverdue();
}

void Notifier::NoteExit(pid_t pid, ExitStatus status) {
  const auto ended = running_.extract(pid);
  if (!ended || status.ok()) return;
  const std::string said = ended.mapped().command.LastLine();
  console_.PrintMessage(fmt::format("--notify failed with status {}{}{}", status.shell_code(),
                                    said.empty() ? "" : ": ", said));
}

void Notifier::Hurry(Duration patience) {
  for (auto& [pid, one] : running_)
    one.give_up_at = std::min(one.give_up_at, Clock::now() + patience);
  KillOverdue();
}

void Notifier::KillOverdue() {
  Instant next = Instant::max();
  std::erase_if(running_, [&](const auto& entry) {
    const Running& one = entry.second;
    if (Clock::now() < one.give_up_at) {
      next = std::min(next, one.give_up_at);
      return false;
    }
    one.command.Kill();
    console_.PrintMessage("--notify took too long, and was ended");
    return true;
  });
  running_.empty() ? overdue_.Cancel() : overdue_.SetAt(next);
}

bool Notifier::Owns(pid_t pid) const { return running_.contains(getsid(pid)); }

void NotifyOfError(const JobSpec& spec, int exit_code, const std::string& error) {
  if (spec.notify_command.empty() || spec.rendezvous.node_rank.value_or(0) != 0) return;
  const Result<SideCommand> command =
      StartNotifying(spec, {.event = "failed", .block = error, .exit_code = exit_code}, 0);
  if (command && !AwaitChild(command->id(), Clock::now() + Notifier::kPatienceAtEnd))
    command->Kill();
}

}  // namespace rankrun
