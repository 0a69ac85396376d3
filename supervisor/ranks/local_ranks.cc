#include "supervisor/ranks/local_ranks.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/text.h"
#include "signals/names.h"
#include "supervisor/report/failure_diagnosis.h"
#include "supervisor/report/shm_advice.h"

namespace rankrun {
namespace {

constexpr size_t kDescriptorsToCleanUp = 8;
constexpr Duration kTimeToSignalAll = 200ms;
constexpr Duration kWaitForInnerCulprit = 2s;
}  // namespace

Status LocalRanks::Prepare(const RunScope& scope, std::vector<int> fds_for_ranks,
                           int64_t open_files) {
  MemoryPools pools;  // before this process is moved into a cgroup of its own
  resources_.emplace(loop_, spec_, scope, console_);
  RANKRUN_TRY(ReserveDescriptors());
  RANKRUN_TRY(OpenFileTimer());
  RANKRUN_ASSIGN(logs_, RankLogs::Create(spec_, console_, resources_->path()));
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
                                       .free_descriptors = [this] { reserve_.clear(); }},
                   preloader_, [this](Event event) { OnKeeperEvent(std::move(event)); });
  if (spec_.preload.empty()) keepers_->ForkKeepers();
  if (!resources_->hook_folder().empty()) {
    if (const Status listening = agents_.Listen(resources_->PathOf(AgentServer::kSocket));
        !listening)
      console_.Say(listening.error().message +
                   ", so tracebacks need @record, and there are no stacks");
  }
  agents_.AddListener([this](const PythonProcess& /*unused*/, const AgentMessage& message) {
    if (message.kind == "imports") preloader_.Learn(resources_->PathOf("imports"));
  });
  if (const auto warning = SmallShmWarning(ReadShmSpace())) console_.Say(*warning);
  SayKernelGaps(KernelGapConcern::kAllJobs);
  if (spec_.memory.has_rss_budget()) SayKernelGaps(KernelGapConcern::kBudgets);
  if (spec_.hang_timeout > 0s) SayKernelGaps(KernelGapConcern::kHangs);

  const auto on_finding = [this](MemoryFinding found) { OnFinding(std::move(found)); };
  memory_.emplace(loop_, spec_, *resources_, std::move(pools), on_finding, handlers_.samples);
  gpus_.emplace(loop_, spec_, console_,
                GpuMonitor::Handlers{
                    .rank_of = [this](pid_t pid) { return keepers_->RankOf(pid); },
                    .job_pids = [this] { return JobPids(); },
                    .inner_rank_of = [this](pid_t pid) { return InnerRankOf(pid); },
                    .finding = on_finding,
                    .unified_memory =
                        [this](UnifiedGpuUse use) { memory_->NoteUnifiedGpuUse(std::move(use)); }});
  starter_.emplace(loop_, spec_, *resources_, *logs_, *keepers_, console_);
  cleaner_.emplace(loop_, AttemptCleaner::Parts{*resources_, *keepers_, *gpus_, *logs_, console_,
                                                spec_.rules.kill_timeout, handlers_.told_to_stop_at,
                                                handlers_.expects_restart});
  return memory_->Start();
}

void LocalRanks::OnFinding(MemoryFinding finding) const {
  std::visit(Overloaded{[&](Event& event) { handlers_.event(std::move(event)); },
                        [&](Shortage& shortage) {
                          if (shortage.victim) handlers_.annotate(*shortage.victim);
                          handlers_.event(Describe(shortage));
                        },
                        [&](RenewalDue& due) {
                          handlers_.annotate(due.snapshot);
                          handlers_.renewal_due(due);
                        },
                        [&](LeakFound& found) {
                          handlers_.annotate(found.snapshot);
                          const std::optional<GrowthCause>& grows = found.snapshot.grows;
                          if (!grows || !LevelsOff(*grows)) handlers_.event(Describe(found));
                        },
                        [&](BudgetCrossed& crossed) {
                          handlers_.annotate(crossed.snapshot);
                          handlers_.event(Describe(crossed));
                        }},
             finding);
}

void LocalRanks::SayKernelGaps(KernelGapConcern concern) {
  if (!said_gaps_.insert(concern).second) return;
  for (const std::string& gap : KernelGaps(concern)) console_.Say(gap);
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
  RANKRUN_ASSIGN(file_timer_, FileTimer::Open(loop_, path, [this](const auto& expiry) {
                   OnTimerExpired(expiry);
                 }));
  return kOk;
}

void LocalRanks::WarmUp(const std::function<void(const Status&)>& then) {
  if (spec_.preload.empty()) return then(kOk);
  const Result<RankCommand> command =
      MakeRankCommand(spec_, {.is_preloader = true,
                              .journal_library = resources_->journal_library(),
                              .journal = JournalPath(resources_->path())});
  command ? preloader_.Start(*command, spec_.preload, resources_->tag(), then)
          : then(command.error());
}

void LocalRanks::Start(const Attempt& attempt, const action::StartAttempt& start) {
  (void)ReserveDescriptors();
  expired_timers_.clear();
  was_warned_ = false;
  startups_.clear();
  if (start.starts_cold) preloader_.Stop();
  preflight_timer_.reset();
  evidence_.BeginAttempt();
  agents_.BeginAttempt([this, first_rank = start.placement.first_rank](int slot) {
    const auto inherited = [&](const char* name) {
      return ToNumber<int>(Lookup(spec_.environment, name).value_or(""));
    };
    return spec_.has_ranks
               ? RankVariables{first_rank + slot, spec_.virtual_devices.empty() ? slot : 0}
               : RankVariables{inherited("RANK"), inherited("LOCAL_RANK")};
  });
  memory_->BeginAttempt(start.is_preflight);
  gpus_->BeginAttempt(start.is_preflight);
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
  if (signal.recipients == Recipients::kHandlers) SayKernelGaps(KernelGapConcern::kNotices);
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
  SayKernelGaps(KernelGapConcern::kNotices);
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
}

void LocalRanks::Hurry() {
  if (gpus_) gpus_->Hurry(kOutputGrace);
}

std::set<pid_t> LocalRanks::JobPids() const {
  std::set<pid_t> pids = memory_->RecentPids();
  for (int rank = 0; rank < spec_.ranks; ++rank) {
    for (const Process& process : keepers_->ProcessesOf(rank)) pids.insert(process.id.pid);
  }
  std::erase_if(pids,
                [left = resources_->left_running()](pid_t pid) { return left.IsMarked(pid); });
  return pids;
}

void LocalRanks::OnAgentNews() {
  if (agents_.has_turned_away() && !std::exchange(said_turned_away_, true))
    console_.Say("the job has too many Pythons for ulimit -n, so some show no traceback or stack");
  if (agents_.startups() != startups_) {
    memory_->NoteStartups(startups_ = agents_.startups());
    gpus_->NoteStartups(startups_);
  }
  if (spec_.ranks > 1) return;
  std::vector<std::pair<InnerRank, ProcessId>> living;
  for (const InnerRank& rank : agents_.inner_ranks()) {
    if (const auto contact = agents_.ContactOf(rank.process))
      living.emplace_back(rank, contact->id);
  }
  const auto pythons = std::ranges::count_if(agents_.processes(), [](const auto& entry) {
    const PythonProcess& process = entry.second;
    return !process.ended_at && !process.loader_index && !process.is_loader_shell &&
           (!process.is_forked || MayBeRank(process));
  });
  memory_->FollowInner(std::move(living),
                       spec_.memory.per_inner_rank ? static_cast<int>(pythons) : 0);
}

std::optional<InnerRank> LocalRanks::InnerRankOf(pid_t pid) const {
  const std::vector<InnerRank>& ranks = agents_.inner_ranks();
  for (int depth = 0; depth < 64 && pid > 1 && !ranks.empty(); ++depth) {
    if (const auto rank = std::ranges::find(ranks, pid, &InnerRank::pid); rank != ranks.end())
      return *rank;
    pid = ReadProcess(pid).value_or(Process()).parent;
  }
  return std::nullopt;
}

EvidenceQueue::Handlers LocalRanks::EvidenceHandlers() {
  return {
      .ask_agents = [this](const event::RankExited& exited,
                           const auto& then) { AskAgents(exited, then); },
      .files_of =
          [this](int rank) {
            return EvidenceFiles{logs_->ErrorFile(rank), logs_->HiddenStderr(rank)};
          },
      .ready = [this](Event event,
                      bool has_error_file) { OnEvidenceRead(std::move(event), has_error_file); }};
}

void LocalRanks::AskAgents(event::RankExited exited,
                           const std::function<void(event::RankExited)>& then) {
  const auto evidence = [this, exited] {
    agents_.Drain();
    Evidence found =
        EvidenceOf(agents_.processes(), agents_.inner_ranks(), leaders_[exited.rank], exited);
    found.details = exited.evidence.details;
    return found;
  };
  // The rank that has closed its connections may have yet to say why.
  const auto is_settled = [this, evidence, give_up_at = Clock::now() + kWaitForInnerCulprit] {
    const auto may_fail = [&](const InnerRank& rank) {
      const PythonProcess& process = agents_.processes().at(rank.process);
      return !process.ended_at && !process.failure;
    };
    return !BlamesPeer(evidence()) || Clock::now() > give_up_at || handlers_.told_to_stop_at() ||
           std::ranges::none_of(agents_.inner_ranks(), may_fail);
  };
  const auto finish = [this, evidence, exited, then]() mutable {
    exited.evidence = evidence();
    handlers_.explain(std::move(exited), then);
  };
  agents_.inner_ranks().empty() ? Copy(finish)() : culprit_.Await(is_settled, finish);
}

void LocalRanks::OnKeeperEvent(Event event) {
  if (const auto* started = std::get_if<event::RankStarted>(&event))
    memory_->Follow(started->rank, keepers_->KeeperOf(started->rank),
                    leaders_[started->rank] = started->pid);
  if (auto* exited = std::get_if<event::RankExited>(&event)) {
    if (spec_.ranks == 1) {
      agents_.Drain();
      agents_.NoteExit(leaders_[exited->rank], exited->status);
    }
    const PythonProcess* python = exited->status.ok() ? agents_.MainOf(exited->rank) : nullptr;
    if (python != nullptr) exited->evidence.left_at = python->left_at;
  }
  evidence_.Add(std::move(event));
}

void LocalRanks::OnEvidenceRead(Event event, bool has_error_file) {
  auto* exited = std::get_if<event::RankExited>(&event);
  if (exited != nullptr && preloader_.has_forked_learnt_ranks()) {
    const auto startup = agents_.startups().find(exited->rank);
    exited->evidence.died_warm =
        startup == agents_.startups().end() || !startup->second.first_backward_at;
  }
  if (exited != nullptr && !exited->status.ok()) {
    handlers_.poll_signals();  // a stop that was sent to the whole job is the cause, not this rank
    const int rank = exited->rank;
    if (has_error_file) logs_->NoteErrorFile(rank);
    ExplainBusError(memory_->TightestShm(), *exited);
    Evidence& evidence = exited->evidence;
    if (evidence.write && evidence.details.empty()) evidence.details = Describe(*evidence.write);
    if (expired_timers_.contains(rank))
      exited->evidence.details.push_back({"why", expired_timers_[rank]});
    memory_->ExplainOomKill(*exited, handlers_.annotate);
  }
  handlers_.event(std::move(event));
}

void LocalRanks::OnTimerExpired(const FileTimer::Expiry& expiry) {
  for (int rank = 0; rank < spec_.ranks; ++rank) {
    for (const Process& process : keepers_->ProcessesOf(rank)) {
      if (process.id.pid != expiry.pid) continue;
      expired_timers_[rank] =
          fmt::format("the watchdog timer {} of pid {} expired, so it was sent {}",
                      Quoted(expiry.scope), expiry.pid, SignalName(expiry.signal));
      keepers_->Order(rank, KeeperMessage::kSignalMember,
                      Json::Object{{"pid", expiry.pid}, {"signal", expiry.signal}});
    }
  }
}

void LocalRanks::CleanUp(const Attempt& attempt, int first_rank, AttemptCleaner::Then then) {
  reserve_.clear();
  cleaner_->CleanUp(attempt, first_rank, std::move(then));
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
