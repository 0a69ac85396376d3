#include "supervisor/ranks/rank_starter.h"

#include "base/exit_codes.h"
#include "base/text.h"
#include "supervisor/report/wording/wording.h"

namespace rankrun {

namespace {

constexpr Duration kQuietStart = 5s;

}  // namespace

RankStarter::RankStarter(EventLoop& loop, const JobSpec& spec, const RunResources& resources,
                         RankLogs& logs, KeeperPool& keepers, Console& console)
    : spec_(std::make_shared<JobSpec>(spec)),
      resources_(resources),
      logs_(logs),
      keepers_(keepers),
      console_(console),
      background_(loop),
      slow_start_(loop, [&] {
        console.PrintMessage(fmt::format(
            "the ranks will start once the disk answers; waiting for {} or their program",
            logs.attempt_folder()));
      }) {}

void RankStarter::Start(const action::StartAttempt& start, const std::string& timer_file,
                        std::function<void(bool)> then) {
  const std::string name = start.is_preflight ? fmt::format("preflight_{}", start.round)
                                              : fmt::format("attempt_{}", start.number);
  LaunchOrder order{spec_, resources_.state(), logs_.BeginAttempt(name, start.placement.first_rank),
                    start.saves};
  for (int rank = 0; rank < spec_->ranks; ++rank)
    order.ranks.push_back(SettingFor(rank, start, timer_file));
  phase_ = Phase::kWaitingForDisk;
  slow_start_.SetAfter(kQuietStart);
  background_.Run<PreparedLaunch>(
      // A disk that works is waited for, or folders would be made after the run's was removed.
      [this, give_up_at = Clock::now() + kOutputGrace] {
        return phase_ == Phase::kAbandoned && Clock::now() > give_up_at;
      },
      [order = std::move(order)] { return PrepareLaunch(order); },
      [this, start, then = std::move(then)](auto& prepared) {
        slow_start_.Cancel();
        const bool is_wanted = std::exchange(phase_, Phase::kDone) != Phase::kAbandoned;
        if (prepared) Tell(prepared->mending, start);
        if (is_wanted) Launch(std::move(prepared->ranks), start.is_preflight);
        then(is_wanted);
      });
}

bool RankStarter::Abandon() {
  if (is_waiting()) phase_ = Phase::kAbandoned;
  return is_waiting();
}

RankSetting RankStarter::SettingFor(int rank, const action::StartAttempt& start,
                                    const std::string& timer_file) const {
  return {
      .local_rank = rank,
      .placement = start.placement,
      .attempt = start.number,
      .restarts = start.restarts,
      .max_restarts = start.max_restarts,
      .is_preflight = start.is_preflight,
      .store_address = spec_->store.host.empty() ? start.master_address : spec_->store.host,
      .store_port = std::to_string(spec_->store.port != 0 ? spec_->store.port : start.master_port),
      .error_file = logs_.ErrorFile(rank),
      .timer_file = timer_file,
      .heartbeat_file = resources_.HeartbeatFile(rank),
      .agent_folder = resources_.agent_folder(),
      .run_folder = resources_.path(),
      .journal_library = resources_.journal_library(),
      .journal = JournalPath(resources_.path()),
      .journal_spare = resources_.state() ? resources_.journal()->spare_path() : "",
      .output_rings = logs_.rings()->Setting(),
      .gpus = start.gpus,
      .times_nccl = start.lessons.times_nccl,
      .blocks_launches = start.lessons.blocks_launches};
}

void RankStarter::Tell(const Mending& mending, const action::StartAttempt& start) {
  const SaveNews folder{spec_->checkpoint_folder};
  for (const std::string& line : Describe(mending, folder)) console_.PrintMessage(line);
  if (mending.last_save && !start.is_preflight && start.placement.node_rank == 0)
    console_.PrintMessage(fmt::format("the job gets its --resume-args, for {}",
                                      Printable(folder.PathOf(*mending.last_save))));
}

void RankStarter::Launch(std::vector<LaunchFiles> prepared, bool is_preflight) {
  for (int rank = 0; rank < spec_->ranks; ++rank) {
    Result<PerStream<Fd>> streams = logs_.OpenStreams(rank, std::move(prepared[rank].files));
    const Result<RankCommand>& command = prepared[rank].command;
    if (!streams) {
      keepers_.FailToStart({rank, kExitLauncherFailed, streams.error().message});
    } else if (!command) {
      keepers_.FailToStart({rank, ExitCodeForUnrunnable(command.error()), command.error().message});
    } else {
      keepers_.StartRank(rank, *command, std::move(*streams), !is_preflight);
    }
  }
  logs_.StartTee();
}

}  // namespace rankrun
