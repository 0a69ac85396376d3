#include "launcher/slurm/requeue.h"

#include "base/console.h"
#include "base/text.h"
#include "host/process/command.h"
#include "launcher/slurm/job_record.h"

namespace rankrun {
namespace {

constexpr Duration kPatienceWithSlurm = 1min;

Status Requeue(const Settings& settings) {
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
  PrintMessageNow(fmt::format("the ranks have saved, so job {} is requeued ({} of {})", job,
                              done + 1, settings.max_requeues));
  // The first task of an array has the array's id, which would requeue them all.
  const auto array = Lookup(*record, "ArrayJobId");
  const auto index = Lookup(*record, "ArrayTaskId");
  RANKRUN_TRY(OutputOf({"scontrol", "requeue", array && index ? *array + "_" + *index : job},
                       environment, kPatienceWithSlurm));
  return kOk;
}

}  // namespace

Status CheckRequeue(const Settings& settings) {
  if (!settings.requeue || Lookup(settings.spec.environment, "SLURM_JOB_ID")) return kOk;
  return Fail("--requeue needs a Slurm batch job; submit it with sbatch, or leave the flag out");
}

void RequeueIfWarned(const Settings& settings, const RunResult& result) {
  // When ranks save and leave in different steps, the later ones fail as the victims of the first.
  const std::optional<Cause>& cause = result.verdict.cause;
  const bool saved = result.verdict.exit_code == 0 || (cause && cause->blames_peer);
  if (!settings.requeue || !result.was_warned || !saved || result.node_rank != 0) return;
  if (const Status requeued = Requeue(settings); !requeued) {
    PrintMessageNow("the job is not requeued: " + requeued.error().message);
  }
}

}  // namespace rankrun
