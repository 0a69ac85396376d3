#include "supervisor/cleanup/run_resources.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/background.h"
#include "base/files.h"
#include "base/text.h"
#include "host/installation.h"
#include "supervisor/cleanup/dead_runs.h"
#include "supervisor/report/closing_block.h"

namespace rankrun {
namespace {

constexpr Duration kLongestSweep = 2min;
constexpr Duration kPatienceWithDeadRuns = 10s;
constexpr size_t kLongestRecordedCommand = 200;

}  // namespace

RunResources::RunResources(EventLoop& loop, const JobSpec& spec, const RunScope& scope,
                           Console& console)
    : spec_(spec), console_(console), background_(loop) {
  if (const Status opened = Open(scope); !opened) {
    console_.PrintMessage(
        opened.error().message +
        "; running without tracebacks and shared-memory cleanup (set RANKRUN_STATE_DIR)");
    return;
  }
  if (spec.uses_journal) {
    journal_library_ = Support(RANKRUN_JOURNAL_LIBRARY, "most leaked shared memory will stay");
  }
  if (spec.uses_agent) agent_folder_ = Support("python", "tracebacks need @record");
}

std::function<void()> RunResources::Closer(bool sweeps_again) {
  if (!state_ || std::exchange(is_closed_, true)) return [] {};
  return [state = state_, nesting = *nesting_, keeps_record = keeps_record_, sweeps_again] {
    if (sweeps_again) SweepRun(state->journal(), UnixTime(), {state->record().keep_patterns});
    if (state->record().cgroups) state->record().cgroups->Dismantle();
    state->Close(!keeps_record);
    if (!keeps_record) nesting.Leave();
  };
}

Status RunResources::Open(const RunScope& scope) {
  RANKRUN_ASSIGN(RunFolder folder, RunFolder::Create(spec_.environment));
  nesting_.emplace(spec_.environment, folder.path(), spec_.keep_patterns);
  const MemorySpec& memory = spec_.memory;
  std::optional<RankCgroups> cgroups;
  // The kernel would charge and kill what is to be left running.
  if (memory.has_rss_budget() && memory.enforces && memory.uses_cgroup && !memory.per_inner_rank &&
      spec_.leave_running.empty())
    cgroups = RankCgroups::Create(spec_.ranks);
  RunRecord record{.scope = scope,
                   .launcher = getpid(),
                   .started = UnixTime(),
                   .command = spec_.title.substr(0, kLongestRecordedCommand),
                   .tag = tag_.value_or(ProcessTag()).value,
                   .keep_patterns = spec_.keep_patterns,
                   .cgroups = cgroups,
                   .leave_running = spec_.leave_running};
  std::ranges::copy(nesting_->outer_keep_patterns(), std::back_inserter(record.keep_patterns));
  if (Status written = WriteRunRecord(folder.path(), record); !written) {
    if (cgroups) cgroups->Dismantle();
    folder.Remove();
    nesting_->Leave();
    return written;
  }
  state_ = std::make_shared<RunState>(std::move(folder), std::move(record));
  return kOk;
}

std::string RunResources::Support(const std::string& name, std::string_view consequence) {
  const std::optional<std::string> path = FindSupportFile(name);
  if (!path) {
    console_.PrintMessage(
        fmt::format("lib/rankrun/{} is missing beside rankrun, so {}", name, consequence));
    return {};
  }
  // LD_PRELOAD and PYTHONPATH have no way to quote these.
  const auto is_plain = [](const std::string& text) {
    return text.find_first_of(" :$") == std::string::npos;
  };
  if (is_plain(*path)) return *path;
  if (is_plain(PathOf(name)) && symlink(path->c_str(), PathOf(name).c_str()) == 0)
    return PathOf(name);
  if (!support_folder_) support_folder_ = Fd(open(ParentOf(*path).c_str(), O_PATH | O_CLOEXEC));
  return ProcPath(getpid(), fmt::format("fd/{}/{}", support_folder_.get(), name));
}

std::string RunResources::PathOf(std::string_view name) const {
  return state_ ? fmt::format("{}/{}", path(), name) : "";
}

void RunResources::Sweep(std::function<void(SweepResult)> then) {
  if (!state_) return then({});
  background_.Run<SweepResult>(
      kLongestSweep,
      [state = state_, began = std::exchange(swept_at_, UnixTime())] {
        SweepResult swept = SweepRun(state->journal(), began, {state->record().keep_patterns, 1s});
        state->journal().ForgetWhatIsGone();
        return swept;
      },
      [this, then = std::move(then)](const std::optional<SweepResult>& result) {
        if (result) return then(*result);
        KeepRecord();
        then({.left = {"removing shared memory did not finish; run rankrun clean later"}});
      });
}

std::vector<std::string> FinishDeadRunsBeforeStart(const JobSpec& spec) {
  std::vector<std::string> messages;
  for (const FoundRun& run : FinishDeadRuns(spec.environment, {.keep_patterns = spec.keep_patterns,
                                                              .patience = kPatienceWithDeadRuns,
                                                              .hurries = true})) {
    const std::string lines = CleanupLines(run.cleanup);
    if (lines.empty()) continue;
    messages.push_back(fmt::format("an earlier run of {} was killed before it could clean up{}",
                                   Quoted(run.record.command), lines));
  }
  return messages;
}

}  // namespace rankrun
