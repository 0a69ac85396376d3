#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/console.h"
#include "base/fd.h"
#include "supervisor/job_spec.h"
#include "supervisor/logs/tee.h"

namespace rankrun {

// Where each rank's output goes, in torchrun's layout:
// <log dir>/<run id>_<random>/attempt_<n>/<local rank>/{stdout.log,stderr.log,error.json}
class RankLogs {
 public:
  // Without --log-dir the layout is made in `scratch_folder`, if there is one.
  static Result<std::unique_ptr<RankLogs>> Create(const JobSpec& spec, Console& console,
                                                  const std::string& scratch_folder);

  void BeginAttempt(const std::string& name, int first_rank);
  // A stream whose file cannot be made goes to the console.
  Result<PerStream<Fd>> OpenStreams(int local_rank);
  void StartTee();
  // Then poll `flushed`.
  void EndAttempt();
  bool flushed() const { return !tee_ || tee_->finished(); }

  Bytes BytesTeed(int local_rank) const { return teed_.at(local_rank); }
  const std::string& attempt_folder() const { return attempt_folder_; }

  // These are empty where there is no such file or folder.
  std::string KeptRunFolder() const { return spec_.logs.folder ? run_folder_ : ""; }
  std::string ErrorFile(int local_rank) const;
  std::string HiddenStderr(int local_rank) const;
  // Under --log-dir, if it holds anything.
  std::string KeptFolder(int local_rank) const;

 private:
  RankLogs(const JobSpec& spec, Console& console, std::string run_folder)
      : spec_(spec), console_(console), run_folder_(std::move(run_folder)), teed_(spec.ranks) {}

  Result<Fd> OpenStream(int local_rank, Stream stream);
  std::string PathOf(int local_rank, std::string_view name) const;
  bool IsShown(int local_rank) const;
  bool IsTeed(int local_rank, Stream stream) const;
  bool HasOwnFile(int local_rank, Stream stream) const;

  const JobSpec& spec_;
  Console& console_;
  std::string run_folder_;
  std::string attempt_folder_;
  int first_rank_ = 0;
  std::vector<std::atomic<Bytes>> teed_;
  std::vector<TeeSource> sources_;  // until the tee starts
  std::unique_ptr<Tee> tee_;
};

}  // namespace rankrun
