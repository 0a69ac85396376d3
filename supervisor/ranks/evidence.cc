#include "supervisor/ranks/evidence.h"

#include <algorithm>
#include <csignal>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"

namespace rankrun {
namespace {

constexpr size_t kLongestTraceback = 16 * kKiB;
constexpr size_t kStderrLines = 20;
constexpr Duration kFailureIsStaleAfter = 60s;

// Keeps both ends: the last frames matter most, but a huge message would push them out.
std::string Shortened(std::string_view text) {
  while (text.ends_with('\n')) text.remove_suffix(1);
  if (text.size() <= kLongestTraceback) return std::string(text);
  return fmt::format("{}\n[... {} left out ...]\n{}", text.substr(0, kLongestTraceback / 2),
                     FormatSize(static_cast<Bytes>(text.size() - kLongestTraceback)),
                     text.substr(text.size() - kLongestTraceback / 2));
}

// The file has a line "raised|exiting PID TIME STATUS" and a traceback, or faulthandler's dump.
void ReadHookFile(const std::string& path, pid_t leader, event::RankExited& exited) {
  const std::string content = ReadFile(path).value_or("");
  const std::string_view text = content;
  if (const size_t dump = text.rfind("Fatal Python error: "); dump != std::string_view::npos) {
    // A process can survive such a signal by handling it.
    if (exited.status.signal != SIGKILL && exited.status.signal != SIGTERM) {
      exited.evidence.traceback = Shortened(text.substr(dump));
    }
    return;
  }
  const size_t head_end = text.find('\n');
  const std::vector<std::string_view> head = Words(text.substr(0, head_end));
  if (head.size() != 4) return;
  const Instant at(FromSeconds(std::clamp(ToDecimal(head[2]).value_or(0), 0.0, 1e9)));
  const std::optional<int> status = ToNumber<int>(head[3]);
  const bool doomed = head[0] == "raised" && ToNumber<pid_t>(head[1]) == leader;
  // SystemExit can be caught, and a wrapper script can carry on after a Python has failed.
  if (!doomed && (exited.status.signal != 0 || exited.at - at > kFailureIsStaleAfter)) return;
  exited.evidence.raised_at = at;
  exited.evidence.was_doomed = doomed;
  exited.evidence.exit_code = status;
  exited.evidence.traceback = Shortened(text.substr(head_end + 1));
}

Json ReadErrorFile(const std::string& path) {
  return Json::Parse(ReadFile(path).value_or("")).value_or({});
}

void UseErrorFile(const Json& error, event::RankExited& exited) {
  const Json& message = error["message"];
  exited.evidence.waited_for_peers = error["waits_for_peers"].boolean().value_or(false);
  std::string text = message["extraInfo"]["py_callstack"].text().value_or("");
  const std::string summary = message.text().value_or(message["message"].text().value_or(""));
  // The summary of an exception is the end of its traceback, but for the module's name.
  if (!Contains(text, Trim(summary)))
    text += (text.empty() || text.ends_with('\n') ? "" : "\n") + summary;
  if (text.empty()) return;
  exited.evidence.traceback = Shortened(text);

  const Json& stamp = message.text() ? error["timestamp"] : message["extraInfo"]["timestamp"];
  const std::optional<double> written = stamp.text() ? ToDecimal(*stamp.text()) : stamp.number();
  if (!written || exited.evidence.raised_at) return;
  // It is in whole seconds, so take the end of that second.
  const double age = std::clamp(UnixTime() - *written - 1, 0.0, 86400.0);
  exited.evidence.raised_at = Clock::now() - FromSeconds(age);
}

std::string LastLines(const std::string& path) {
  const std::string tail = ReadFileTail(path, kLongestTraceback / 2).value_or("");
  const std::vector<std::string_view> lines = Split(Trim(tail), '\n');
  const auto shown = static_cast<ptrdiff_t>(std::min(lines.size(), kStderrLines));
  return Join({lines.end() - shown, lines.end()}, "\n");
}

}  // namespace

void GatherEvidence(const EvidenceFiles& files, pid_t leader, event::RankExited& exited) {
  ReadHookFile(files.traceback_file, leader, exited);
  UseErrorFile(ReadErrorFile(files.error_file), exited);
  if (exited.evidence.traceback.empty()) exited.evidence.traceback = LastLines(files.hidden_stderr);
}

Evidence ReadErrorEvidence(const std::string& error_file) {
  event::RankExited unfinished{};
  UseErrorFile(ReadErrorFile(error_file), unfinished);
  return unfinished.evidence;
}

Status WriteErrorFile(const std::string& path, const Cause& cause, const std::string& message,
                      const std::string& rank_error_file) {
  Json error = ReadErrorFile(rank_error_file);
  Json body = error["message"];
  if (body["message"].is_null()) {
    const std::string stamp = std::to_string(static_cast<int64_t>(UnixTime()));
    body = Json::Object{
        {"message", body.text().value_or(message)},
        {"extraInfo", Json::Object{{"py_callstack", cause.traceback}, {"timestamp", stamp}}}};
  }
  body.Set("errorCode", cause.exit_code);
  error.Set("message", body);
  return WriteFileAtomically(path, error.Pretty());
}

}  // namespace rankrun
