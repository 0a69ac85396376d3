#include "launcher/slurm/wrapper_link.h"

#include <poll.h>

#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {
namespace {

constexpr int kPatienceMs = 1500;

void SendLine(const Fd& link, const std::string& line) {
  send(link.get(), (line + "\n").data(), line.size() + 1, MSG_NOSIGNAL);
}

}  // namespace

Fd ConnectToWrapper(Environment& environment) {
  const std::string value = Lookup(environment, kWrapperVariable).value_or("");
  environment.erase(kWrapperVariable);
  const std::vector<std::string_view> parts = Split(value, ':');
  if (parts.size() != 2) return {};
  const auto address = Address::Parse(Lookup(environment, "SLURM_LAUNCH_NODE_IPADDR").value_or(""),
                                      ToNumber<uint16_t>(parts[0]).value_or(0));
  if (!address) return {};
  Result<Fd> link = BeginConnecting(*address);
  if (!link) return {};
  pollfd connected{.fd = link->get(), .events = POLLOUT};
  if (poll(&connected, 1, kPatienceMs) != 1 || !FinishConnecting(link->get())) return {};
  SendLine(*link, std::string(parts[1]));
  return std::move(*link);
}

void SendVerdictToWrapper(const Fd& link, const Verdict& verdict) {
  if (!link) return;
  const std::optional<Cause>& cause = verdict.cause;
  const bool is_consequence =
      cause && (cause->blames_peer || cause->kind == CauseKind::kInterrupted ||
                cause->kind == CauseKind::kNodeLost);
  SendLine(link, fmt::format("{} {}", verdict.exit_code, is_consequence ? 0 : 1));
}

}  // namespace rankrun
