#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "host/ipc/journal.h"
#include "host/run_folder.h"
#include "supervisor/cleanup/run_record.h"

namespace rankrun {

// A live run's folder, record and journal, which it keeps short and makes again if they are
// deleted. Threads share it, since each of its methods but TendInBackground may wait for a disk.
class RunState : public std::enable_shared_from_this<RunState> {
 public:
  RunState(RunFolder folder, RunRecord record);

  const RunFolder& folder() const { return folder_; }
  const RunRecord& record() const { return record_; }
  Journal& journal() { return journal_; }

  void Tend();
  void TendInBackground();
  bool was_deleted() const { return was_deleted_; }
  void Close(bool removes_folder);

 private:
  const RunFolder folder_;
  const RunRecord record_;
  Journal journal_;
  std::atomic<bool> is_tending_ = false;
  std::atomic<bool> was_deleted_ = false;
  std::mutex mutex_;  // guards the rest
  std::optional<RunFolder> remade_;
  bool is_closed_ = false;
};

}  // namespace rankrun
