#include "supervisor/model/snapshot.h"

namespace rankrun {

std::vector<RankStack> Survey::Stacks() const {
  std::vector<RankStack> stacks;
  std::ranges::transform(waits, std::back_inserter(stacks), &HangSample::stack);
  return stacks;
}

const PythonProcess* NodeSnapshot::Python(int64_t number) const {
  const auto found = pythons.find(number);
  return found == pythons.end() ? nullptr : &found->second;
}

const TallyLog* NodeSnapshot::TalliesOf(const Rank& rank) const {
  const PythonProcess* python = Python(rank.python);
  return python != nullptr && python->tallies && python->tallies->latest().at != Instant()
             ? &*python->tallies
             : nullptr;
}

bool NodeSnapshot::IsSilent(const Rank& rank, Instant now) const {
  const PythonProcess* python = Python(rank.python);
  return rank.is_running && python != nullptr && !python->ended_at && !python->has_finished &&
         (TalliesOf(rank) == nullptr || now - TalliesOf(rank)->latest().at > TallyLog::kSilence);
}

bool NodeSnapshot::counts_collectives() const {
  return std::ranges::any_of(pythons,
                             [](const auto& entry) { return entry.second.tallies.has_value(); });
}

RankStack NodeSnapshot::StackOf(const Rank& rank) const {
  const PythonProcess* python = Python(rank.python);
  if (python == nullptr)
    return {rank.id.rank, rank.id.host, rank.id.pid, {}, StackProblem::kNoAgent};
  RankStack stack{rank.id.rank, rank.id.host, python->stack.pid != 0 ? python->pid : rank.id.pid,
                  python->stack.frames, python->stack.problem};
  for (const auto& [number, loader] : python->awaited_loaders) {
    const bool is_stuck = IsFrozen(loader.problem) || loader.problem == StackProblem::kNoAnswer;
    if (loader.frames.empty() ? !is_stuck : !LoaderIsAtWork(loader.frames)) continue;
    // A forked worker still has the frames of its rank below its own.
    std::vector<Frame>& frames = stack.loaders.emplace_back(loader).frames;
    if (!frames.empty())
      frames.erase(std::ranges::find(frames, "_worker_loop", &Frame::function) + 1, frames.end());
  }
  return stack;
}

std::vector<RankStack> NodeSnapshot::StacksOfRunningRanks() const {
  std::vector<RankStack> stacks;
  for (const Rank& rank : ranks()) {
    if (rank.is_running) stacks.push_back(StackOf(rank));
  }
  return stacks;
}

const PaceLog* NodeSnapshot::PaceOf(const Rank& rank) const {
  const PythonProcess* python = Python(rank.python);
  return python != nullptr && !python->pace.is_empty() ? &python->pace : nullptr;
}

Pace NodeSnapshot::PaceBy(Pace (PaceLog::*measure)() const) const {
  Pace pace;
  for (const Rank& rank : started_by_command().empty() ? trees() : started_by_command()) {
    if (const PaceLog* log = PaceOf(rank)) pace.AddRank((log->*measure)());
  }
  return pace;
}

std::set<int> NodeSnapshot::CpusOfRanks() const {
  std::set<int> cpus;
  for (const auto& [number, python] : pythons) cpus.insert(python.cpus.begin(), python.cpus.end());
  return cpus;
}

std::map<pid_t, int> NodeSnapshot::InnerRanksByPid() const {
  std::map<pid_t, int> ranks;
  for (const auto& [number, python] : pythons) {  // parents first
    const auto rank = std::ranges::find(started_by_command(), number, &Rank::python);
    const PythonProcess* parent = Python(python.parent);
    if (rank != started_by_command().end()) {
      ranks[python.pid] = rank->id.rank;
    } else if (parent != nullptr && ranks.contains(parent->pid)) {
      ranks[python.pid] = ranks[parent->pid];
    }
  }
  return ranks;
}

double NodeSnapshot::cores() const {
  const auto cpus = static_cast<double>(CpusOfRanks().size());
  return std::min(cpus, cpu_quota.value_or(cpus));
}

double NodeSnapshot::cores_used() const {
  double used = 0;
  for (const Rank& tree : trees()) used += tree.is_gone ? 0 : tree.activity.cpu_share();
  return used;
}

bool NodeSnapshot::uses_torch() const {
  return std::ranges::any_of(rows, [](const Rank& rank) { return rank.startup.uses_torch; });
}

std::optional<Instant> NodeSnapshot::first_backward_at() const {
  std::optional<Instant> latest;
  for (const Rank& tree : trees()) latest = std::max(latest, tree.startup.first_backward_at);
  return latest;
}

const Survey* NodeSnapshot::SurveyOf(Survey::Topic topic) const {
  const Survey* survey = NewsOf<Survey>();
  return survey != nullptr && survey->topic == topic ? survey : nullptr;
}

}  // namespace rankrun
