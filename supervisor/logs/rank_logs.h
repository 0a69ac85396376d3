#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/console.h"
#include "base/fd.h"
#include "supervisor/logs/output_rings.h"
#include "supervisor/logs/tee.h"
#include "supervisor/model/job_spec.h"

namespace rankrun {

// Those that a rank writes to by itself.
using LogFiles = PerStream<std::optional<Result<Fd>>>;

// An attempt's folder, to be made on a thread that may wait for the disk.
struct AttemptFolder {
  std::string path;                       // empty if there is none
  std::string replaces;                   // the last attempt's, unless it is kept
  std::vector<PerStream<bool>> has_file;  // by local rank

  std::vector<LogFiles> Make() const;
};

// Where each rank's output goes, in torchrun's layout:
// <log dir>/<run id>_<random>/attempt_<n>/<local rank>/{stdout.log,stderr.log,error.json}
class RankLogs {
 public:
  // Without --log-dir the layout is made in `scratch_folder`, if there is one.
  static Result<std::unique_ptr<RankLogs>> Create(const JobSpec& spec, Console& console,
                                                  const std::string& scratch_folder);

  AttemptFolder BeginAttempt(const std::string& name, int first_rank);
  // A stream whose file cannot be made goes to the console.
  Result<PerStream<Fd>> OpenStreams(int local_rank, LogFiles files);
  void StartTee();
  // Then poll `flushed`.
  void EndAttempt();
  bool flushed() const { return !tee_ || tee_->finished(); }

  const std::shared_ptr<const OutputRings>& rings() const { return rings_; }
  Bytes BytesTeed(int local_rank) const { return teed_.at(local_rank); }
  const std::string& attempt_folder() const { return attempt_folder_; }

  // These are empty where there is no such file or folder.
  std::string KeptRunFolder() const { return spec_.logs.folder ? run_folder_ : ""; }
  std::string ErrorFile(int local_rank) const;
  std::string HiddenStderr(int local_rank) const;
  // Under --log-dir, if it holds anything.
  std::string KeptFolder(int local_rank) const;
  void NoteErrorFile(int local_rank) { with_error_file_.insert(local_rank); }

 private:
  RankLogs(const JobSpec& spec, Console& console, std::string run_folder)
      : spec_(spec), console_(console), run_folder_(std::move(run_folder)), teed_(spec.ranks) {}

  Result<Fd> OpenStream(int local_rank, Stream stream, std::optional<Result<Fd>> file);
  std::string PathOf(int local_rank, std::string_view name) const;
  TerminalSize TerminalOf(int local_rank) const;
  bool IsShown(int local_rank) const;
  bool IsTeed(int local_rank, Stream stream) const;
  bool IsPiped(int local_rank, Stream stream) const;
  bool HasOwnFile(int local_rank, Stream stream) const;

  const JobSpec& spec_;
  Console& console_;
  std::string run_folder_;
  std::string attempt_folder_;
  std::shared_ptr<const OutputRings> rings_ = std::make_shared<OutputRings>(spec_.ranks);
  int first_rank_ = 0;
  std::set<int> with_error_file_;
  std::vector<std::atomic<Bytes>> teed_;
  std::vector<TeeSource> sources_;  // until the tee starts
  std::unique_ptr<Tee> tee_;
};

// Once told to stop, rankrun waits no longer than this for a reader or a disk to take output.
inline constexpr Duration kOutputGrace = 2s;

}  // namespace rankrun
