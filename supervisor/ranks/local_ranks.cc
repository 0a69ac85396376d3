#include "supervisor/ranks/local_ranks.h"

#include <fcntl.h>
#include <unistd.h>

#include "host/ipc/object.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

constexpr size_t kDescriptorsToCleanUp = 8;
constexpr Duration kTimeToSignalAll = 200ms;

}  // namespace

Status LocalRanks::Prepare(const RunScope& scope, std::vector<int> fds_for_ranks,
                           int64_t open_files) {
  resources_.emplace(loop_, spec_, scope, console_);
  RANKRUN_TRY(ReserveDescriptors());
  RANKRUN_TRY(OpenFileTimer());
  RANKRUN_ASSIGN(logs_, RankLogs::Create(spec_, console_, resources_->path()));
  preloader_.PassOn(fds_for_ranks);
  keepers_.emplace(loop_,
                   KeeperPool::Options{.ranks = spec_.ranks,
                                       .folder = resources_->folder(),
                                       .tag = resources_->tag(),
                                       .cgroups = resources_->cgroups(),
                                       .left_running = resources_->left_running(),
                                       .uses_journal = !resources_->journal_library().empty(),
                                       .report_path = spec_.report_path.value_or(""),
                                       .fds_for_ranks = std::move(fds_for_ranks),
                                       .open_files_for_ranks = open_files,
                                       .free_descriptors = [this] { reserve_.clear(); },
                                       .is_helper = handlers_.is_helper,
                                       .on_other_exit = handlers_.child_ended},
                   preloader_, handlers_.event);
  if (spec_.preload.empty()) keepers_->ForkKeepers();
  const std::optional<ShmSpace> shm = ReadShmSpace();
  if (const auto warning = shm ? SmallShmWarning(shm->size) : std::nullopt)
    console_.PrintMessage(*warning);
  WarnOfKernelGaps(KernelGapConcern::kAllJobs);
  if (spec_.memory.has_rss_budget()) WarnOfKernelGaps(KernelGapConcern::kBudgets);
  if (spec_.hang_timeout > 0s) WarnOfKernelGaps(KernelGapConcern::kHangs);

  starter_.emplace(loop_, spec_, *resources_, *logs_, *keepers_, console_);
  return kOk;
}

void LocalRanks::WarnOfKernelGaps(KernelGapConcern concern) {
  if (!named_gaps_.insert(concern).second) return;
  for (const std::string& gap : KernelGaps(concern)) console_.PrintMessage(gap);
}

// Ranks may use up the rest, and cleaning up after them must not fail for that.
Status LocalRanks::ReserveDescriptors() {
  while (reserve_.size() < kDescriptorsToCleanUp) {
    Fd spare(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0));
    if (!spare) return Fail("cannot open enough files; raise ulimit -n");
    reserve_.push_back(std::move(spare));
  }
  return kOk;
}

Status LocalRanks::OpenFileTimer() {
  if (Lookup(spec_.environment, "TORCHELASTIC_ENABLE_FILE_TIMER") != "1") return kOk;
  const std::string path = LookupNonEmpty(spec_.environment, "TORCHELASTIC_TIMER_FILE")
                               .value_or(resources_->PathOf("watchdog_timer"));
  if (path.empty()) return Fail("the file timer needs a path; set TORCHELASTIC_TIMER_FILE");
  RANKRUN_ASSIGN(file_timer_, FileTimer::Open(loop_, path, [this](const auto& timer) {
                   OnTimerExpired(timer);
                 }));
  return kOk;
}

void LocalRanks::WarmUp(const std::function<void(const Status&)>& then) {
  if (spec_.preload.empty()) return then(kOk);
  const Result<RankCommand> command =
      MakeRankCommand(spec_, {.is_preloader = true,
                              .journal_library = resources_->journal_library(),
                              .journal = JournalPath(resources_->path())});
  command ? preloader_.Start(*command, resources_->tag(), then) : then(command.error());
}

void LocalRanks::Start(const Attempt& attempt, const action::StartAttempt& start) {
  (void)ReserveDescriptors();
  expired_timers_.clear();
  held_.reset();
  was_warned_ = false;
  if (start.starts_cold) preloader_.Stop();
  preflight_timer_.reset();
  if (file_timer_) file_timer_->ForgetTimers();
  const auto then = [this, &attempt, is_preflight = start.is_preflight](bool started) {
    for (int rank = 0; rank < spec_.ranks && !started; ++rank)
      handlers_.event(event::TreeEmptied{rank});
    if (!started) return;
    if (is_preflight)
      preflight_timer_.emplace(loop_, spec_.preflight_timeout, attempt, *logs_, handlers_.event);
    for (const int signal : std::exchange(early_notices_, {})) PassOnNotice(signal);
  };
  starter_->Start(start, file_timer_ ? file_timer_->path() : "", then);
}

void LocalRanks::Kill(int rank) {
  if (!starter_->Abandon()) keepers_->Order(rank, KeeperMessage::kKill);
}

void LocalRanks::Signal(const action::Signal& signal) {
  if (starter_->Abandon()) return;
  if (signal.recipients == Recipients::kHandlers) WarnOfKernelGaps(KernelGapConcern::kNotices);
  keepers_->Order(signal.rank,
                  signal.recipients == Recipients::kTree     ? KeeperMessage::kSignalTree
                  : signal.recipients == Recipients::kLeader ? KeeperMessage::kSignalLeader
                                                             : KeeperMessage::kNotify,
                  Json::Object{{"signal", signal.signal}});
}

// Slurm may be sending it to every process. A second copy could kill a rank that has already saved
// and is on its way out, so the keepers first get time to see theirs.
void LocalRanks::PassOnNotice(int signal) {
  was_warned_ = true;
  if (starter_->is_waiting()) return (void)early_notices_.insert(signal);
  WarnOfKernelGaps(KernelGapConcern::kNotices);
  if (!Lookup(spec_.environment, "SLURM_JOB_ID"))
    return keepers_->OrderAll(KeeperMessage::kNotify, Json::Object{{"signal", signal}});
  const auto pass_on = [this, signal] {
    keepers_->OrderAll(KeeperMessage::kNotify,
                       Json::Object{{"signal", signal}, {"unless_sent_to_all", true}});
  };
  notices_.try_emplace(signal, loop_, pass_on).first->second.SetAfter(kTimeToSignalAll);
}

void LocalRanks::Pause() { keepers_->OrderAll(KeeperMessage::kPause); }

void LocalRanks::Resume(Duration paused) {
  keepers_->OrderAll(KeeperMessage::kResume);
  if (file_timer_) file_timer_->Postpone(paused);
  if (preflight_timer_) preflight_timer_->Postpone(paused);
  for (const RankId& rank : held_.value_or(std::vector<RankId>())) SetHeld(rank, true);
}

void LocalRanks::Hold(std::optional<std::vector<RankId>> ranks) {
  for (const RankId& rank : held_.value_or(std::vector<RankId>())) SetHeld(rank, false);
  held_ = std::move(ranks);
  for (const RankId& rank : held_.value_or(std::vector<RankId>())) SetHeld(rank, true);
}

void LocalRanks::SetHeld(const RankId& rank, bool is_held) {
  if (!rank.is_tree()) return SignalMember(rank.slot, rank.pid, is_held ? SIGSTOP : SIGCONT);
  keepers_->Order(rank.slot, is_held ? KeeperMessage::kPause : KeeperMessage::kResume);
}

void LocalRanks::SignalMember(int slot, pid_t pid, int signal) {
  keepers_->Order(slot, KeeperMessage::kSignalMember,
                  Json::Object{{"pid", pid}, {"signal", signal}});
}

void LocalRanks::OnTimerExpired(const ExpiredTimer& timer) {
  for (int rank = 0; rank < spec_.ranks && !held_; ++rank) {
    for (const Process& process : keepers_->ProcessesOf(rank)) {
      if (process.id.pid != timer.pid) continue;
      expired_timers_[rank] = timer;
      SignalMember(rank, timer.pid, timer.signal);
    }
  }
}

std::function<void()> LocalRanks::Close() {
  reserve_.clear();
  keepers_->Dismiss();
  preloader_.Stop();
  const bool was_warm = !spec_.preload.empty();  // what the imports made has outlived every attempt
  if (was_warm) keepers_->KillAdoptedTrees();
  return [close = resources_->Closer(was_warm),
          timer_file = file_timer_ ? file_timer_->Disown() : ""] {
    if (!timer_file.empty()) unlink(timer_file.c_str());
    close();
  };
}

}  // namespace rankrun
