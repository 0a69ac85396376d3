#include "signals/names.h"

#include <csignal>
#include <utility>
#include <vector>

#include "base/text.h"

namespace rankrun {
namespace {

constexpr std::pair<int, std::string_view> kNames[] = {
    {SIGHUP, "HUP"},   {SIGINT, "INT"},       {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},
    {SIGTRAP, "TRAP"}, {SIGABRT, "ABRT"},     {SIGBUS, "BUS"},   {SIGFPE, "FPE"},
    {SIGKILL, "KILL"}, {SIGUSR1, "USR1"},     {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"},
    {SIGPIPE, "PIPE"}, {SIGALRM, "ALRM"},     {SIGTERM, "TERM"}, {SIGCHLD, "CHLD"},
    {SIGCONT, "CONT"}, {SIGSTOP, "STOP"},     {SIGTSTP, "TSTP"}, {SIGTTIN, "TTIN"},
    {SIGTTOU, "TTOU"}, {SIGURG, "URG"},       {SIGXCPU, "XCPU"}, {SIGXFSZ, "XFSZ"},
    {SIGPROF, "PROF"}, {SIGVTALRM, "VTALRM"}, {SIGIO, "IO"},     {SIGWINCH, "WINCH"},
    {SIGPWR, "PWR"},   {SIGSYS, "SYS"}};

}  // namespace

std::string SignalName(int signal) {
  for (const auto& [number, name] : kNames) {
    if (number == signal) return fmt::format("SIG{}", name);
  }
  return fmt::format("signal {}", signal);
}

Result<int> ParseSignal(std::string_view text) {
  std::string wanted = ToUpper(Trim(text));
  if (const auto number = ToNumber<int>(wanted); number && *number > 0 && *number <= SIGRTMAX) {
    return *number;
  }
  if (!wanted.starts_with("SIG")) wanted = "SIG" + wanted;
  if (wanted == "SIGRTMIN") return SIGRTMIN;
  if (wanted == "SIGRTMAX") return SIGRTMAX;
  std::vector<std::string> names;
  for (const auto& [number, name] : kNames) {
    names.push_back(SignalName(number));
    if (names.back() == wanted) return number;
  }
  if (const auto close = ClosestMatch(wanted, names)) {
    return Fail("{} is not a signal; did you mean {}?", Quoted(text), *close);
  }
  return Fail("{} is not a signal; write a name such as SIGUSR1", Quoted(text));
}

}  // namespace rankrun
