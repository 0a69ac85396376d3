#include "supervisor/cleanup/janitor.h"

#include <unistd.h>

#include "base/background.h"
#include "base/text.h"
#include "host/installation.h"
#include "supervisor/cleanup/dead_runs.h"
#include "supervisor/closing_block.h"

namespace rankrun {
namespace {

constexpr Duration kLongestSweep = 2min;
constexpr Duration kPatienceWithDeadRuns = 10s;
constexpr size_t kLongestRecordedCommand = 200;

}  // namespace

Janitor::Janitor(EventLoop& loop, const JobSpec& spec, const RunScope& scope, Console& console)
    : spec_(spec), console_(console), awaiter_(loop) {
  if (const Status opened = Open(scope); !opened) {
    Close();
    console_.Say(opened.error().message +
                 "; running without tracebacks and shared-memory cleanup (set RANKRUN_STATE_DIR)");
    return;
  }
  journal_ = std::make_shared<Journal>(JournalPath(folder_->path()));
  if (spec.uses_journal) {
    journal_library_ = Support(RANKRUN_JOURNAL_LIBRARY, "most leaked shared memory will stay");
  }
  if (spec.python_hook) hook_folder_ = Support("python", "tracebacks need @record");
}

void Janitor::Close() {
  journal_.reset();
  if (cgroups_) std::exchange(cgroups_, std::nullopt)->Dismantle();
  if (folder_ && !keeps_record_) folder_->Remove();
  folder_.reset();
}

Status Janitor::Open(const RunScope& scope) {
  RANKRUN_ASSIGN(folder_, RunFolder::Create(spec_.environment));
  const MemorySpec& memory = spec_.memory;
  if (memory.has_rss_budget() && memory.enforces && memory.uses_cgroup)
    cgroups_ = RankCgroups::Create(spec_.ranks);
  return WriteRunRecord(folder_->path(), {.scope = scope,
                                          .launcher = getpid(),
                                          .started = UnixTime(),
                                          .command = spec_.title.substr(0, kLongestRecordedCommand),
                                          .tag = tag_.value_or(ProcessTag()).value,
                                          .keep_patterns = spec_.keep_patterns,
                                          .cgroups = cgroups_});
}

std::string Janitor::Support(const std::string& name, std::string_view consequence) {
  const std::optional<std::string> path = FindSupportFile(name);
  if (!path) {
    console_.Say(fmt::format("lib/rankrun/{} is missing beside rankrun, so {}", name, consequence));
    return {};
  }
  // LD_PRELOAD and PYTHONPATH have no way to quote these.
  if (path->find_first_of(" :$") == std::string::npos) return *path;
  return symlink(path->c_str(), PathOf(name).c_str()) == 0 ? PathOf(name) : "";
}

std::string Janitor::PathOf(std::string_view name) const {
  return folder_ ? fmt::format("{}/{}", folder_->path(), name) : "";
}

void Janitor::Sweep(std::function<void(SweepResult)> then) {
  if (journal_) journal_->CatchUp();
  OwnedObjects objects = journal_ ? journal_->objects() : OwnedObjects();
  if (objects.empty()) return then({});

  InBackground<SweepResult>(
      awaiter_, kLongestSweep,
      [objects = std::move(objects), keep = spec_.keep_patterns] {
        return rankrun::Sweep(objects, keep);
      },
      [this, then = std::move(then)](const std::optional<SweepResult>& result) {
        if (result) return then(*result);
        KeepRecord();
        then({.left = {"removing shared memory did not finish; run rankrun clean later"}});
      });
}

void Janitor::SweepNow() {
  if (!journal_) return;
  journal_->CatchUp();
  rankrun::Sweep(journal_->objects(), spec_.keep_patterns);
}

std::vector<std::string> FinishDeadRunsBeforeStart(const JobSpec& spec) {
  std::vector<std::string> messages;
  for (const FoundRun& run :
       FinishDeadRuns(spec.environment, spec.keep_patterns, kPatienceWithDeadRuns)) {
    const std::string lines = CleanupLines(run.cleanup);
    if (lines.empty()) continue;
    messages.push_back(fmt::format("an earlier run of {} was killed before it could clean up{}",
                                   Quoted(run.record.command), lines));
  }
  return messages;
}

}  // namespace rankrun
