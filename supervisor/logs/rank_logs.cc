#include "supervisor/logs/rank_logs.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/macros.h"
#include "base/random.h"
#include "base/text.h"
#include "host/net/net.h"

namespace rankrun {
namespace {

constexpr PerStream<const char*> kLogNames{"stdout.log", "stderr.log"};
constexpr size_t kLongestIdInName = 128;

std::string PrefixFor(const JobSpec& spec, int first_rank, int local_rank) {
  const std::string number = std::to_string(local_rank);
  if (spec.logs.prefix_template.empty() && spec.logs.merges)
    return fmt::format("[{}] ", first_rank + local_rank);
  if (spec.logs.prefix_template.empty()) return fmt::format("[{}{}]:", spec.role, number);
  return ExpandMacros(spec.logs.prefix_template, {{"role_name", spec.role},
                                                  {"local_rank", number},
                                                  {"rank", std::to_string(first_rank + local_rank)},
                                                  {"hostname", HostName()}});
}

}  // namespace

Result<std::unique_ptr<RankLogs>> RankLogs::Create(const JobSpec& spec, Console& console,
                                                   const std::string& scratch_folder) {
  const std::string root = spec.logs.disabled ? "" : spec.logs.folder.value_or(scratch_folder);
  std::string folder;
  if (!root.empty()) {
    const std::string id = ReplaceAll(spec.run_id.substr(0, kLongestIdInName), "/", "_");
    folder = fmt::format("{}/{}_{}", AbsolutePath(root), id, RandomName(8));
    const Status made = MakeFolders(folder, 0700);
    if (!made && spec.logs.folder) return Fail("--log-dir: {}", made.error().message);
  }
  return std::unique_ptr<RankLogs>(new RankLogs(spec, console, folder));
}

std::vector<LogFiles> AttemptFolder::Make() const {
  std::vector<LogFiles> files(has_file.size());
  if (!replaces.empty()) RemoveTree(replaces);
  if (path.empty()) return files;
  (void)MakeFolders(path);
  for (size_t rank = 0; rank < files.size(); ++rank) {
    const std::string folder = fmt::format("{}/{}/", path, rank);
    mkdir(folder.c_str(), 0777);
    for (const Stream stream : kStreams) {
      if (has_file[rank][stream])
        files[rank][stream] = Open(folder + kLogNames[stream], O_WRONLY | O_CREAT | O_APPEND);
    }
  }
  return files;
}

AttemptFolder RankLogs::BeginAttempt(const std::string& name, int first_rank) {
  first_rank_ = first_rank;
  tee_.reset();
  with_error_file_.clear();
  AttemptFolder folder{.replaces = spec_.logs.folder ? "" : attempt_folder_};
  if (!run_folder_.empty()) folder.path = attempt_folder_ = run_folder_ + "/" + name;
  for (int rank = 0; rank < spec_.ranks; ++rank)
    folder.has_file.push_back(
        {HasOwnFile(rank, Stream::kStdout), HasOwnFile(rank, Stream::kStderr)});
  return folder;
}

Result<PerStream<Fd>> RankLogs::OpenStreams(int local_rank, LogFiles files) {
  PerStream<Fd> streams;
  for (const Stream stream : kStreams) {
    RANKRUN_ASSIGN(streams[stream], OpenStream(local_rank, stream, std::move(files[stream])));
  }
  rings_->NoteStreams(local_rank, streams, TerminalOf(local_rank), spec_.keeps_history);
  return streams;
}

// The size that its lines have on our terminal, if they come there through a pipe.
TerminalSize RankLogs::TerminalOf(int local_rank) const {
  constexpr int kNarrowest = 20;
  for (const Stream stream : {Stream::kStderr, Stream::kStdout}) {
    if (const auto size = IsPiped(local_rank, stream) ? MeasureTerminal(stream) : std::nullopt) {
      const auto prefix = static_cast<int>(PrefixFor(spec_, first_rank_, local_rank).size());
      return TerminalSize{std::max(size->columns - prefix, kNarrowest), size->rows};
    }
  }
  return {};
}

void RankLogs::StartTee() {
  if (sources_.empty()) return;
  PerStream<DuplicateFilter> filters;
  for (const Stream stream : kStreams) {
    if (spec_.logs.duplicate_filters[stream].empty() || attempt_folder_.empty()) continue;
    filters[stream] = {spec_.logs.duplicate_filters[stream],
                       fmt::format("{}/filtered_{}", attempt_folder_, kLogNames[stream])};
  }
  Result<std::unique_ptr<Tee>> tee =
      Tee::Start(console_, std::exchange(sources_, {}), std::move(filters), spec_.logs.merges);
  if (tee) {
    tee_ = std::move(*tee);
  } else {
    console_.PrintMessage(tee.error().message + "; ranks will fail when they write");
  }
}

Result<Fd> RankLogs::OpenStream(int local_rank, Stream stream, std::optional<Result<Fd>> file) {
  const std::string path = PathOf(local_rank, kLogNames[stream]);
  if (IsPiped(local_rank, stream)) {
    RANKRUN_ASSIGN(Pipe pipe, MakePipe());
    // A copy that would be deleted at the end could only fill the disk.
    sources_.push_back({stream, std::move(pipe.read), PrefixFor(spec_, first_rank_, local_rank),
                        spec_.logs.folder && IsTeed(local_rank, stream) ? path : "",
                        &teed_[local_rank], first_rank_ + local_rank});
    return std::move(pipe.write);
  }
  if (file) {
    if (*file) return std::move(*file);
    console_.PrintMessage(file->error().message + "; that output goes to the console");
  } else if (!IsShown(local_rank)) {
    return Open("/dev/null", O_WRONLY);
  }
  Fd same(fcntl(stream == Stream::kStdout ? STDOUT_FILENO : STDERR_FILENO, F_DUPFD_CLOEXEC, 0));
  if (!same) return FailWithErrno("cannot pass on the console");
  return same;
}

void RankLogs::EndAttempt() {
  if (tee_) tee_->Finish();
}

bool RankLogs::IsShown(int local_rank) const {
  return spec_.logs.shown_ranks.empty() || spec_.logs.shown_ranks.contains(local_rank);
}

bool RankLogs::IsTeed(int local_rank, Stream stream) const {
  return spec_.logs.tee[local_rank][stream] && IsShown(local_rank) && !spec_.logs.disabled;
}

bool RankLogs::IsPiped(int local_rank, Stream stream) const {
  return IsTeed(local_rank, stream) ||
         (spec_.logs.merges && IsShown(local_rank) && !HasOwnFile(local_rank, stream));
}

bool RankLogs::HasOwnFile(int local_rank, Stream stream) const {
  return !attempt_folder_.empty() && !IsTeed(local_rank, stream) &&
         (spec_.logs.redirects[local_rank][stream] || spec_.logs.tee[local_rank][stream]);
}

std::string RankLogs::PathOf(int local_rank, std::string_view name) const {
  return attempt_folder_.empty() ? "" : fmt::format("{}/{}/{}", attempt_folder_, local_rank, name);
}

std::string RankLogs::ErrorFile(int local_rank) const { return PathOf(local_rank, "error.json"); }

std::string RankLogs::HiddenStderr(int local_rank) const {
  return HasOwnFile(local_rank, Stream::kStderr) ? PathOf(local_rank, kLogNames.err) : "";
}

std::string RankLogs::KeptFolder(int local_rank) const {
  bool has_files = with_error_file_.contains(local_rank);
  for (const Stream stream : kStreams)
    has_files |= IsTeed(local_rank, stream) || HasOwnFile(local_rank, stream);
  return spec_.logs.folder && has_files ? PathOf(local_rank, "") : "";
}

}  // namespace rankrun
