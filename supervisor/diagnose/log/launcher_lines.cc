#include "supervisor/diagnose/log/launcher_lines.h"

#include <csignal>

#include "base/text.h"
#include "signals/names.h"

namespace rankrun {

namespace {

// As shells, srun and faulthandler name them.
constexpr std::pair<std::string_view, int> kSignalPhrases[] = {
    {"Killed", SIGKILL},     {"Segmentation fault", SIGSEGV}, {"Aborted", SIGABRT},
    {"Bus error", SIGBUS},   {"Illegal instruction", SIGILL}, {"Floating", SIGFPE},
    {"Terminated", SIGTERM}, {"killed  ", SIGKILL},           {"segmentation fault", SIGSEGV}};

constexpr std::pair<std::string_view, LogStop::Kind> kSlurmReasons[] = {
    {"DUE TO TIME LIMIT", LogStop::Kind::kTimeLimit},
    {"DUE TO PREEMPTION", LogStop::Kind::kPreempted},
    {"DUE TO NODE FAILURE", LogStop::Kind::kNodeFailure},
    {"Node failure on", LogStop::Kind::kNodeFailure},
    {"DUE TO JOB REQUEUE", LogStop::Kind::kRequeued},
    {"kill event", LogStop::Kind::kOutOfMemory},
    {": Out Of Memory", LogStop::Kind::kOutOfMemory},
    {" CANCELLED AT ", LogStop::Kind::kCancelled}};

// "SIGKILL", wherever it stands.
int SignalNamedIn(std::string_view text) {
  for (int signal = 1; signal < SIGSYS; ++signal) {
    if (Contains(text, SignalName(signal))) return signal;
  }
  return 0;
}

int RankAfter(std::string_view text, std::string_view before) {
  return std::clamp(NumberIn(text, before).value_or(-1), -1, kLargestRank);
}

}  // namespace

ExitStatus StatusOfCode(int code) {
  // A launcher that exits with its child's -9 has 247.
  if (code == 256 - SIGKILL || code == 256 - SIGSEGV || code == 256 - SIGABRT) code -= 256;
  const int signal = code < 0 ? -code : code > 128 && code < 128 + SIGSYS ? code - 128 : 0;
  return signal != 0 ? ExitStatus{.signal = std::min(signal, 64)} : ExitStatus{.code = code};
}

std::optional<LoggedExit> ExitIn(std::string_view text) {
  LoggedExit exit;
  if (const auto of_deepspeed = NumberIn(text, "exits with return code = ")) {
    // The command on that line is the last rank's, whichever failed.
    exit.status = StatusOfCode(*of_deepspeed);
  } else if (const auto of_lightning = NumberIn(text, " terminated with code ")) {
    exit.status = StatusOfCode(*of_lightning);
    exit.of.rank = RankAfter(text, "[rank: ");
    exit.pid = NumberIn(text, "with PID ").value_or(0);
  } else if (text.starts_with("rankrun: ")) {
    exit.status = {.code = NumberIn(text, ") exited with status ").value_or(0),
                   .signal = Contains(text, ") was killed by SIG") ? SignalNamedIn(text) : 0};
    exit.of.rank = RankAfter(text, "rankrun: rank ");
  } else if (Contains(text, "ProcessExitedException")) {
    exit.status = {.code = NumberIn(text, "exit code ").value_or(0), .signal = SignalNamedIn(text)};
    exit.of.local_rank = RankAfter(text, ": process ");
  } else if (Contains(text, "CalledProcessError")) {
    exit.status = {.code = NumberIn(text, "exit status ").value_or(0),
                   .signal = SignalNamedIn(text.substr(text.rfind(']') + 1))};
  } else if (const auto of_mpirun = NumberIn(text, " exited on signal ")) {
    exit.status = StatusOfCode(-std::abs(*of_mpirun));
    exit.of.rank = RankAfter(text, "process rank ");
  } else {
    exit.teller = LoggedExit::Teller::kOuter;
    if (Contains(text, "srun: error: ")) {
      const size_t task = text.find(": task");
      if (task == std::string_view::npos) return std::nullopt;
      exit.host = text.substr(0, task).substr(text.rfind(' ', task) + 1, 100);
      text.remove_prefix(task);
    }
    // Of srun and pdsh, of mpirun, and of Hydra, which prints an exception itself and exits.
    exit.status =
        StatusOfCode(NumberIn(text, "xited with exit code ")
                         .value_or(NumberIn(text, "Exit code:    ")
                                       .value_or(Contains(text, "HYDRA_FULL_ERROR") ? 1 : 0)));
    const auto* named = std::ranges::find_if(
        kSignalPhrases, [&](const auto& one) { return Contains(text, one.first); });
    if (named != std::end(kSignalPhrases)) exit.status.signal = named->second;
  }
  return exit.status.ok() ? std::nullopt : std::optional(exit);
}

std::optional<LogStop> StopIn(std::string_view text) {
  for (const auto& [phrase, kind] : kSlurmReasons) {
    if (Contains(text, phrase)) return LogStop{kind};
  }
  if (text.starts_with("KeyboardInterrupt")) return LogStop{.signal = SIGINT};
  if (!Contains(text, "eceived ") && !Contains(text, "SignalException")) return std::nullopt;
  const int signal = NumberIn(text, Contains(text, "got signal: ") ? "got signal: " : "Received ")
                         .value_or(SignalNamedIn(text));
  return signal > 0 && signal <= 64 ? std::optional(LogStop{.signal = signal}) : std::nullopt;
}

}  // namespace rankrun
