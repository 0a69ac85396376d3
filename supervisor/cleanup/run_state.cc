#include "supervisor/cleanup/run_state.h"

#include "base/files.h"
#include "base/thread.h"

namespace rankrun {

RunState::RunState(RunFolder folder, RunRecord record)
    : folder_(std::move(folder)),
      record_(std::move(record)),
      journal_(JournalPath(folder_.path())) {
  journal_.Reserve();
}

void RunState::Tend() {
  const std::lock_guard lock(mutex_);
  if (is_closed_ || !journal_.NeedsRewrite()) return;
  const std::string& path = folder_.path();
  if (!Exists(journal_.path())) {
    was_deleted_ = true;
    if (!Exists(path)) {
      if (!MakeFolders(ParentOf(path), 0700) || !IsPrivateFolder(ParentOf(path)) ||
          !MakeFolders(path, 0700))
        return;
      // Locked before it has a record, or another launcher would take this run for dead.
      remade_ = RunFolder::Claim(path);
      if (!remade_) return (void)RemoveTree(path);
    }
    if (!IsPrivateFolder(path)) return;
    (void)WriteRunRecord(path, record_);
  }
  journal_.Rewrite();
}

void RunState::TendInBackground() {
  if (!journal_.NeedsRewrite() || is_tending_.exchange(true)) return;
  const auto tend = [self = shared_from_this()] {
    self->Tend();
    self->is_tending_ = false;
  };
  if (!StartThread(tend)) tend();
}

void RunState::Close(bool removes_folder) {
  const std::lock_guard lock(mutex_);
  journal_.Close();  // removing the folder may need that descriptor
  if (!std::exchange(is_closed_, true) && removes_folder) folder_.Remove();
}

}  // namespace rankrun
