#include "supervisor/failure_inquiry.h"

#include "base/files.h"
#include "base/text.h"
#include "supervisor/diagnose/failure/cuda_oom.h"
#include "supervisor/diagnose/failure/explain.h"
#include "supervisor/diagnose/failure/first_failure.h"
#include "supervisor/diagnose/failure/gpu_scene.h"
#include "supervisor/diagnose/failure/recognise.h"
#include "supervisor/ranks/error_file.h"

namespace rankrun {

namespace {

constexpr Duration kWaitForInnerCulprit = 2s;
// A rank may take this long to die after its last words, as when it dumps its core.
constexpr Duration kOldestWords = 5min;
// On a disk that does not answer, the failure is reported without its traceback.
constexpr Duration kPatienceWithFiles = 5s;
// When a group times out, all nodes fail at once, and each would ask all the others.
constexpr int kMostNodesThatAllAsk = 64;

}  // namespace

void FailureInquiry::Add(Event event) {
  if (const auto* exited = std::get_if<event::RankExited>(&event);
      exited != nullptr && parts_.spec.ranks == 1) {
    parts_.observer.agents().Drain();
    parts_.observer.agents().NoteExit(parts_.observer.Snapshot().rows.at(0).id.pid, exited->status);
  }
  events_.push_back(std::move(event));
  if (events_.size() == 1) PassOn();
}

void FailureInquiry::PassOn() {
  for (; !events_.empty(); events_.pop_front()) {
    if (std::holds_alternative<event::RankExited>(events_.front())) {
      if (!exited().status.ok()) return AskAgents();
      const NodeSnapshot& node = parts_.observer.Snapshot();
      const Rank& tree = node.rows.at(exited().rank);
      const PythonProcess* python = node.Python(tree.python);
      exited().facts.finished = {
          tree.id, python != nullptr ? python->left_at.value_or(exited().at) : exited().at,
          python != nullptr && HasGroup(*python)
              ? ErrorBeforeFinishing(*python, StderrOfRank(), exited().at)
              : ""};
      exited().facts.died_warm =
          parts_.ranks.preloader().has_forked_learnt_ranks() && !tree.startup.first_backward_at;
    }
    parts_.on_event(events_.front());
  }
}

StderrLines FailureInquiry::StderrOfRank() {
  const Instant since =
      std::max(parts_.observer.attempt().started_at - 1ms, exited().at - kOldestWords);
  return parts_.ranks.logs().rings()->ReadErrors(exited().rank, since);
}

void FailureInquiry::AskAgents() {
  const auto is_settled = [this, give_up_at = Clock::now() + kWaitForInnerCulprit] {
    parts_.observer.agents().Drain();
    const NodeSnapshot& node = parts_.observer.Snapshot();
    const FailureFacts& facts = exited().facts = FactsFromAgents(node, exited(), StderrOfRank());
    const Instant now = Clock::now();
    return now > give_up_at || parts_.is_told_to_stop() ||
           (!MayNameCulpritYet(node, facts) &&
            now >= facts.raised_at.value_or(now) + TimeForPeersToFail(node, facts));
  };
  const auto has_verdict = [this] {
    return !parts_.diagnosis.progress().hangs().AwaitsVerdict(parts_.observer.Snapshot(),
                                                              Clock::now());
  };
  awaiter_.Await(is_settled, [this, has_verdict] {
    const FailureFacts& facts = exited().facts;
    parts_.diagnosis.Take(news::RankFailed{Recognise(facts).is_timeout(), !ErrorOf(facts).empty(),
                                           facts.status.value_or(exited().status).shell_code()});
    awaiter_.Await(has_verdict, [this] { AskDriver(); });
  });
}

void FailureInquiry::AskDriver() {
  const Recognition known = Recognise(exited().facts);
  const std::optional<CudaOomMessage> message =
      known.Is("cuda_oom") ? ParseCudaOom(exited().facts.error_text()) : std::nullopt;
  if (!message && !known.is_gpu_fault() && !known.Is("duplicate_gpu") &&
      !known.Is("invalid_ordinal"))
    return AskNodes();
  parts_.observer.gpus().SampleNow([this, message](const DriverSample& sample) {
    FailureFacts& facts = exited().facts;
    AddGpus(parts_.observer.Snapshot(), sample, parts_.observer.Snapshot().visible_gpus, facts);
    if (!message) return AskNodes();
    const MemoryDiagnoser& memory = parts_.diagnosis.memory();
    CudaOomScene& scene =
        facts.gpu.emplace(CudaOomScene{*message, {}, memory.vram().CurveOf(facts.id.row)});
    scene.curve.grows = memory.GrowthOf(facts.id.row, Resource::kVram);
    if (const auto began_at =
            parts_.observer.Snapshot().rows.at(facts.id.slot).startup.steps_began_at())
      scene.trained_for = facts.raised_at.value_or(exited().at) - *began_at;
    for (const char* variable : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"})
      scene.has_expandable_segments |= Contains(
          Lookup(parts_.spec.environment, variable).value_or(""), "expandable_segments:True");
    const std::vector<GpuUser> users = UsersAt(scene, sample);
    for (const GpuUser& user : users) scene.tenants.push_back(TenantOf(user, facts.id));
    const auto identify = [users, id = facts.id, trees = parts_.observer.Trees()] {
      std::vector<GpuTenant> tenants;
      tenants.reserve(users.size());
      for (const GpuUser& user : users) tenants.push_back(IdentifyTenant(user, id, trees));
      return tenants;
    };
    background_.Run<std::vector<GpuTenant>>(1s, identify, [this, &scene](auto& tenants) {
      if (tenants) scene.tenants = std::move(*tenants);
      AskNodes();
    });
  });
}

void FailureInquiry::AskNodes() {
  if (!exited().facts.was_forming_group) return ReadFiles();
  const Placement& placement = parts_.observer.attempt().placement;
  const auto take = [this](const Survey& survey) {
    exited().facts.group = DiagnoseGroup(survey, parts_.observer.Snapshot());
    ReadFiles();
  };
  parts_.surveyor.Ask({Survey::Topic::kGroup}, kTimeToSurveyGroup, take,
                      placement.node_rank != 0 && placement.nodes > kMostNodesThatAllAsk);
}

void FailureInquiry::ReadFiles() {
  using Reading = std::pair<FailureFacts, bool>;
  const int round = parts_.observer.attempt().round;
  if (round_of_stuck_disk_ == round) return Finish();
  RankLogs& logs = parts_.ranks.logs();
  const FailureFiles files{logs.ErrorFile(exited().rank), logs.HiddenStderr(exited().rank),
                           parts_.observer.attempt().started_at};
  const auto read = [facts = exited().facts, files]() mutable {
    ReadFailureFiles(files, facts);
    return Reading(facts, Exists(files.error_file));
  };
  background_.Run<Reading>(kPatienceWithFiles, read,
                           [this, &logs, round](std::optional<Reading>& reading) {
                             if (reading) exited().facts = std::move(reading->first);
                             if (reading && reading->second) logs.NoteErrorFile(exited().rank);
                             if (!reading) round_of_stuck_disk_ = round;
                             exited().facts.is_disk_stuck = !reading;
                             Finish();
                           });
}

void FailureInquiry::Finish() {
  FailureFacts& facts = exited().facts;
  const int slot = exited().rank;
  const MemorySampler& sampler = parts_.observer.memory();
  facts.died_warm = parts_.ranks.preloader().has_forked_learnt_ranks() &&
                    !parts_.observer.Snapshot().rows.at(slot).startup.first_backward_at;
  facts.shm = sampler.TightestShm();
  facts.blocks_launches = parts_.observer.Snapshot().plan.counters.lessons.blocks_launches ||
                          Lookup(parts_.spec.environment, "CUDA_LAUNCH_BLOCKING") == "1";
  if (const auto& timers = parts_.ranks.expired_timers(); timers.contains(slot))
    facts.timer = timers.at(slot);
  if (const Sigkill sigkill = SigkillIn(facts);
      sigkill != Sigkill::kNone && !facts.dead_keeper && !facts.timer)
    facts.oom_kill = sampler.OomKillOf(facts.id, sigkill == Sigkill::kOfHelper);
  if (facts.oom_kill)
    facts.oom_kill->largest = parts_.diagnosis.memory().Annotated(facts.oom_kill->largest);
  parts_.on_event(events_.front());
  events_.pop_front();
  PassOn();
}

}  // namespace rankrun
