#include "supervisor/ranks/error_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "supervisor/observe/agents/agent_messages.h"
#include "supervisor/observe/stack_dumper.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {

namespace {

constexpr size_t kStderrLines = 20;

Json ReadErrorFile(const std::string& path) {
  return Json::Parse(ReadFile(path).value_or("")).value_or({});
}

void UseErrorFile(const Json& error, FailureFacts& facts) {
  const Json& message = error["message"];
  facts.waited_for_peers |= error["waits_for_peers"].boolean().value_or(false);
  std::string text = message["extraInfo"]["py_callstack"].text().value_or("");
  const std::string summary = message.text().value_or(message["message"].text().value_or(""));
  // The summary of an exception is the end of its traceback, but for the module's name.
  if (!Contains(text, Trim(summary)))
    text += (text.empty() || text.ends_with('\n') ? "" : "\n") + summary;
  if (text.empty()) return;
  facts.traceback = ShortTraceback(text);

  const Json& stamp = message.text() ? error["timestamp"] : message["extraInfo"]["timestamp"];
  const std::optional<double> written = stamp.text() ? ToDecimal(*stamp.text()) : stamp.number();
  if (!written || facts.raised_at) return;
  // It is in whole seconds, so take the end of that second.
  const double age = std::clamp(UnixTime() - *written - 1, 0.0, 86400.0);
  facts.raised_at = Clock::now() - FromSeconds(age);
}

std::string LastLines(const std::string& path) {
  const std::string tail = ReadFileTail(path, 8 * kKiB).value_or("");
  const std::vector<std::string_view> lines = Split(Trim(tail), '\n');
  const auto shown = static_cast<ptrdiff_t>(std::min(lines.size(), kStderrLines));
  return Join({lines.end() - shown, lines.end()}, "\n");
}

// Its birth, since other times change with what is put into a folder.
std::optional<ExistingFile> WhenMade(const FailureFacts& facts, Instant attempt_started_at) {
  struct statx file {};
  if (facts.existing_path.empty() || facts.world_size < 2 || !facts.raised_at ||
      statx(AT_FDCWD, facts.existing_path.c_str(), 0, STATX_BTIME, &file) != 0 ||
      (file.stx_mask & STATX_BTIME) == 0)
    return std::nullopt;
  const double born = static_cast<double>(file.stx_btime.tv_sec) + file.stx_btime.tv_nsec / 1e9;
  const Instant made_at = Clock::now() - FromSeconds(std::clamp(UnixTime() - born, 0.0, 1e9));
  return ExistingFile{facts.existing_path, std::max<Duration>(*facts.raised_at - made_at, 0s),
                      made_at >= attempt_started_at};
}

}  // namespace

void ReadFailureFiles(const FailureFiles& files, FailureFacts& facts) {
  if (facts.crashed_loader) AddSource(facts.crashed_loader->frames, getpid());
  facts.existing = WhenMade(facts, files.attempt_started_at);
  if (!facts.id.is_tree()) return;  // they are the command's
  UseErrorFile(ReadErrorFile(files.error_file), facts);
  if (!facts.traceback.empty()) return;
  facts.traceback = LastLines(files.hidden_stderr);
  facts.has_stderr_as_traceback = !facts.traceback.empty();
}

Status WriteErrorFile(const std::string& path, const Account& cause,
                      const std::string& rank_error_file) {
  Json error = ReadErrorFile(rank_error_file);
  Json body = error["message"];
  if (body["message"].is_null()) {
    const std::string stamp = std::to_string(static_cast<int64_t>(UnixTime()));
    body = Json::Object{
        {"message", body.text().value_or(Headline(cause))},
        {"extraInfo", Json::Object{{"py_callstack", cause.traceback}, {"timestamp", stamp}}}};
  }
  body.Set("errorCode", cause.exit_code);
  error.Set("message", body);
  return WriteFileAtomically(path, error.Pretty());
}

}  // namespace rankrun
