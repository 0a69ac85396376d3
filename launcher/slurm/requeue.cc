#include "launcher/slurm/requeue.h"

#include <csignal>

#include <thread>

#include "base/console.h"
#include "base/text.h"
#include "host/process/command.h"
#include "launcher/slurm/job_record.h"
#include "launcher/slurm/node_list.h"

namespace rankrun {

namespace {

constexpr Duration kPatienceWithSlurm = 1min;
constexpr timespec kWaitForRequeue = {20, 0};
constexpr Duration kTimeToExclude = 3s;
// Slurm takes the list only from a job that has been requeued, and that sends SIGTERM to all of it.
constexpr const char* kRequeueWithout =
    R"(trap '' TERM; scontrol requeue "$0" && scontrol update JobId="$0" ExcNodeList="$1" StartTime=now+10)";

std::vector<std::string> NodesIn(const JobRecord& record, const char* field) {
  const std::string list = Lookup(record, field).value_or("(null)");
  return list == "(null)" ? std::vector<std::string>() : ExpandNodeList(list).value_or({});
}

Status Requeue(const Settings& settings, const RunResult& result) {
  const Environment& environment = settings.spec.environment;
  const std::string job = Lookup(environment, "SLURM_JOB_ID").value_or("");
  // The variables for restarts and arrays may be those of a job that submitted this one.
  const std::optional<JobRecord> record = AskSlurmAboutJob(environment);
  if (!record) return Fail("`scontrol show job {}` gives no answer", Printable(job));
  const int done = ToNumber<int>(Lookup(*record, "Restarts").value_or("")).value_or(0);
  if (done >= settings.max_requeues)
    return Fail("it has had its {} (--max-requeues)", Counted(done, "requeue"));
  // scontrol would bring a cancelled job back to life, too.
  if (Lookup(*record, "JobState") != "RUNNING") return Fail("it is already being ended");
  std::vector<std::string> excluded = NodesIn(*record, "ExcNodeList");
  std::vector<std::string> bad;
  for (const BadNode& node : result.exclusions) {
    if (std::ranges::count(NodesIn(*record, "ReqNodeList"), node.slurm_name) > 0)
      return Fail("it asks for {} with --nodelist, and would wait for ever without it",
                  Printable(node.slurm_name));
    if (!node.slurm_name.empty()) bad.push_back(excluded.emplace_back(node.slurm_name));
  }
  if (result.verdict.needs_other_nodes && bad.empty())
    return Fail("Slurm has not told the bad node's name");
  PrintMessageNow(fmt::format("{}job {} is requeued{} ({} of {})",
                              result.verdict.needs_other_nodes ? "" : "the ranks have saved, so ",
                              job, bad.empty() ? "" : " without " + Printable(Join(bad, ",")),
                              done + 1, settings.max_requeues));
  // The first task of an array has the array's id, which would requeue them all.
  const auto array = Lookup(*record, "ArrayJobId");
  const auto index = Lookup(*record, "ArrayTaskId");
  const std::string id = array && index ? *array + "_" + *index : job;
  using Words = std::vector<std::string>;
  RANKRUN_TRY(OutputOf(bad.empty() ? Words{"scontrol", "requeue", id}
                                   : Words{"sh", "-c", kRequeueWithout, id, Join(excluded, ",")},
                       environment, kPatienceWithSlurm));
  return kOk;
}

// If this task failed now, srun might kill the one that requeues the job.
void AwaitRequeue() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  if (sigtimedwait(&signals, nullptr, &kWaitForRequeue) > 0)
    std::this_thread::sleep_for(kTimeToExclude);
}

}  // namespace

Status CheckRequeue(const Settings& settings) {
  if (!settings.spec.rules.requeues || Lookup(settings.spec.environment, "SLURM_JOB_ID"))
    return kOk;
  return Fail("--requeue needs a Slurm batch job; submit it with sbatch, or leave the flag out");
}

void RequeueIfDue(const Settings& settings, const RunResult& result) {
  // When ranks save and leave in different steps, the later ones fail as the victims of the first.
  const Verdict& verdict = result.verdict;
  const bool saved = verdict.exit_code == 0 || (verdict.cause && verdict.cause->blames_peer);
  if (!settings.spec.rules.requeues ||
      (!verdict.needs_other_nodes && !(result.was_warned && saved)))
    return;
  if (!result.speaks_for_job) return verdict.needs_other_nodes ? AwaitRequeue() : void();
  if (const Status requeued = Requeue(settings, result); !requeued) {
    PrintMessageNow("the job is not requeued: " + requeued.error().message);
  }
}

}  // namespace rankrun
