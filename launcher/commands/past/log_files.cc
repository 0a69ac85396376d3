#include "launcher/commands/past/log_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <filesystem>

#include "base/fd.h"
#include "base/files.h"
#include "base/text.h"

namespace rankrun {

namespace {

namespace fs = std::filesystem;

constexpr size_t kMostLogs = 4096;
constexpr int kDeepestLog = 4;

struct FoundLog {
  fs::file_time_type written_at;
  std::string path;
  std::string job;  // the same for all files of one attempt, or of one Slurm job
  int local_rank = -1;

  auto operator<=>(const FoundLog&) const = default;
};

// torchrun writes <run>/attempt_<n>/<local rank>/{stdout.log,stderr.log,error.json}.
std::optional<FoundLog> AsLog(const fs::directory_entry& entry) {
  std::error_code error;
  const fs::path& path = entry.path();
  const std::string name = path.filename();
  const std::string type = ToLower(path.extension().string());
  const bool is_log = type == ".log" || type == ".out" || type == ".err" || type == ".txt" ||
                      name == "error.json" || name == "stderr" || name == "stdout";
  if (!is_log || name.starts_with("filtered_") || !entry.is_regular_file(error))
    return std::nullopt;
  FoundLog log{entry.last_write_time(error), path};
  const fs::path folder = fs::absolute(path, error).lexically_normal().parent_path();
  const std::optional<int> local_rank = ToNumber<int>(folder.filename().string());
  if (local_rank >= 0 && folder.parent_path().filename().string().starts_with("attempt_")) {
    log.job = folder.parent_path();
    log.local_rank = *local_rank;
  } else if (name.starts_with("slurm-")) {
    log.job = path.stem();
  }
  return log;
}

Result<std::vector<FoundLog>> LogsIn(const std::string& folder) {
  std::vector<FoundLog> logs;
  std::error_code error;
  size_t entries = 0;
  for (fs::recursive_directory_iterator
           next(folder, fs::directory_options::skip_permission_denied, error),
       end;
       next != end; next.increment(error)) {
    if (++entries > 25 * kMostLogs || logs.size() > kMostLogs)
      return Fail(
          "{} has over {} logs, or too many other files; name a folder in it, or the logs "
          "themselves",
          Quoted(folder), kMostLogs);
    if (next.depth() >= kDeepestLog) next.disable_recursion_pending();
    if (std::optional<FoundLog> log = AsLog(*next)) logs.push_back(std::move(*log));
  }
  if (error) return Fail("cannot read {}: {}", Quoted(folder), error.message());
  if (logs.empty())
    return Fail(
        "{} has no .log, .out, .err or .txt file; torchrun writes some only with --tee or "
        "--redirects, so give the job's own output",
        Quoted(folder));
  // The rank that wrote last has probably failed last.
  std::ranges::sort(logs);
  const auto latest = std::find_if(logs.rbegin(), logs.rend(),
                                   [](const FoundLog& log) { return !log.job.empty(); });
  if (latest == logs.rend()) return logs;
  // Nodes that share the folder each have a run of their own in it.
  const FoundLog last = *latest;
  std::set<std::string> jobs = {"", last.job};
  for (const FoundLog& log : logs) {
    const fs::path attempt = log.job;
    const auto run_id = [](const fs::path& one) {
      const std::string run = one.parent_path().filename();
      return run.substr(0, run.rfind('_'));
    };
    if (log.local_rank >= 0 && attempt.filename() == fs::path(last.job).filename() &&
        run_id(attempt) == run_id(last.job) && run_id(attempt) != "none" &&
        last.written_at - log.written_at < 1h)
      jobs.insert(log.job);
  }
  std::erase_if(logs, [&](const FoundLog& log) { return !jobs.contains(log.job); });
  return logs;
}

// @record's file has the traceback that stderr would have had.
Result<ReadLog> ReadRecordedError(const LogSource& source) {
  RANKRUN_ASSIGN(const std::string text, ReadFile(source.path));
  LogReader reader(source.local_rank);
  reader.Add(
      Json::Parse(text).value_or({})["message"]["extraInfo"]["py_callstack"].text().value_or(""));
  ReadLog log = reader.Finish();
  for (LoggedError& error : log.last.errors) error.weight = LoggedError::Weight::kFatal;
  return log;
}

}  // namespace

Result<std::vector<LogSource>> FindLogs(const std::vector<std::string>& paths) {
  std::vector<LogSource> sources;
  for (const std::string& path : paths) {
    if (!IsFolder(path)) {
      std::error_code error;
      sources.push_back(
          {path, AsLog(fs::directory_entry(path, error)).value_or(FoundLog()).local_rank});
      continue;
    }
    RANKRUN_ASSIGN(const std::vector<FoundLog> logs, LogsIn(path));
    for (const FoundLog& log : logs) sources.push_back({log.path, log.local_rank});
  }
  return sources;
}

Result<ReadLog> ReadLogFrom(const LogSource& source) {
  if (BaseName(source.path) == "error.json") return ReadRecordedError(source);
  Fd file;
  if (source.path != "-") {
    RANKRUN_ASSIGN(file, Open(source.path, O_RDONLY));
  }
  LogReader reader(source.local_rank);
  std::vector<char> buffer(64 * kKiB);
  for (bool is_first = true;; is_first = false) {
    const ssize_t got = read(file ? file.get() : STDIN_FILENO, buffer.data(), buffer.size());
    if (got < 0) return FailWithErrno("cannot read {}", Quoted(source.path));
    if (got == 0) return reader.Finish();
    const std::string_view piece(buffer.data(), got);
    // Text that it cannot read would seem to have no failure.
    for (const std::string_view start : {"\x1f\x8b", "\3757zXZ", "\x28\xb5\x2f\xfd", "PK\x03\x04",
                                         "BZh9", "\xff\xfe", "\xfe\xff"}) {
      if (is_first && piece.starts_with(start))
        return Fail("{} is compressed, or not in UTF-8; pipe its text in, as with zcat or iconv",
                    Quoted(source.path));
    }
    reader.Add(piece);
  }
}

}  // namespace rankrun
