#include "supervisor/ranks/evidence.h"

#include <unistd.h>

#include <algorithm>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "supervisor/agents/agent_messages.h"
#include "supervisor/report/failure_diagnosis.h"
#include "supervisor/sampling/stack_dumper.h"

namespace rankrun {
namespace {

constexpr size_t kStderrLines = 20;

Json ReadErrorFile(const std::string& path) {
  return Json::Parse(ReadFile(path).value_or("")).value_or({});
}

void UseErrorFile(const Json& error, event::RankExited& exited) {
  const Json& message = error["message"];
  exited.evidence.waited_for_peers |= error["waits_for_peers"].boolean().value_or(false);
  std::string text = message["extraInfo"]["py_callstack"].text().value_or("");
  const std::string summary = message.text().value_or(message["message"].text().value_or(""));
  // The summary of an exception is the end of its traceback, but for the module's name.
  if (!Contains(text, Trim(summary)))
    text += (text.empty() || text.ends_with('\n') ? "" : "\n") + summary;
  if (text.empty()) return;
  exited.evidence.traceback = ShortTraceback(text);

  const Json& stamp = message.text() ? error["timestamp"] : message["extraInfo"]["timestamp"];
  const std::optional<double> written = stamp.text() ? ToDecimal(*stamp.text()) : stamp.number();
  if (!written || exited.evidence.raised_at) return;
  // It is in whole seconds, so take the end of that second.
  const double age = std::clamp(UnixTime() - *written - 1, 0.0, 86400.0);
  exited.evidence.raised_at = Clock::now() - FromSeconds(age);
}

std::string LastLines(const std::string& path) {
  const std::string tail = ReadFileTail(path, 8 * kKiB).value_or("");
  const std::vector<std::string_view> lines = Split(Trim(tail), '\n');
  const auto shown = static_cast<ptrdiff_t>(std::min(lines.size(), kStderrLines));
  return Join({lines.end() - shown, lines.end()}, "\n");
}

}  // namespace

void GatherEvidence(const EvidenceFiles& files, event::RankExited& exited) {
  Evidence& evidence = exited.evidence;
  if (!evidence.inner) UseErrorFile(ReadErrorFile(files.error_file), exited);
  if (evidence.traceback.empty() && !evidence.inner)
    evidence.traceback = LastLines(files.hidden_stderr);
  if (!evidence.crashed_loader) return;
  std::vector<Frame> frames = ParseFrames(evidence.crashed_loader->dump);
  // A forked worker still has the frames of its rank below its own.
  frames.erase(std::ranges::find(frames, "_worker_loop", &Frame::function), frames.end());
  AddSource(frames, getpid());
  AddCrashedLoader(*evidence.crashed_loader, frames, evidence);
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
