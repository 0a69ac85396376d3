#include "supervisor/policy/exclusion.h"

#include "base/text.h"
#include "supervisor/policy/fitness.h"

namespace rankrun {

namespace {

// A hang that has moved to another node with its rank is the code's.
std::optional<RankId> RootOfHang(const Plan& plan) {
  const std::optional<Cause>& failure = plan.findings.failure;
  const auto* standstill = failure ? failure->Find<Standstill>() : nullptr;
  if (standstill == nullptr || !failure->rank || !standstill->has_culprit() ||
      standstill->reason == Standstill::Reason::kHasFinished ||
      failure->rank->rank == plan.counters.lessons.moved_rank)
    return std::nullopt;
  return failure->rank;
}

// Only those in a row count, so that chance does not add up over a month.
void CountStrikes(const std::optional<RankId>& root, Roster& roster) {
  const auto is_suspect = [&](const Roster::Entry& entry) {
    return entry.is_placed() && entry.status.placement->nodes > 1 &&
           (entry.state->was_slow || (root && root->node == entry.status.placement->node_rank));
  };
  const auto& entries = roster.entries();
  if (std::ranges::none_of(entries, [&](const auto& one) { return is_suspect(one.second); }))
    return;
  for (auto& [id, entry] : roster.entries())
    entry.status.strikes = is_suspect(entry) ? entry.status.strikes + 1 : 0;
}

bool IsInUse(const Roster::Entry& entry) {
  return entry.is_placed() && entry.status.exclusion.empty();
}

// Returns the verdict, for the user.
std::string Exclude(Roster::Entry& entry, const std::string& why, const Roster& roster,
                    Lessons& lessons) {
  const NodeInfo& info = entry.state->info;
  const auto namesakes = std::ranges::count_if(roster.entries(), [&](const auto& one) {
    return one.second.state && one.second.status.host == info.host;
  });
  entry.status.exclusion = why;
  lessons.exclusions.push_back({info.host, info.slurm_name, why, namesakes > 1});
  return fmt::format("{} stays out of this job, as {}", Printable(info.host), why);
}

std::string DescribeLineUp(const Roster& roster, const Quorum& quorum) {
  std::vector<std::string> spares;
  for (const Candidate& node : LineUp(roster.Candidates(), quorum.max)) {
    if (!node.last_rank) spares.push_back(Printable(node.info->host));
  }
  if (spares.empty()) return "with " + Counted(roster.CountAvailable(), "node");
  return fmt::format("on {}, which {} waiting", JoinSome(spares, spares.size()),
                     spares.size() == 1 ? "was" : "were");
}

}  // namespace

void ExcludeUnfitNodes(const Rules& rules, const Quorum& quorum, bool has_progressed, Plan& plan,
                       Roster& roster, AttemptSummary& summary) {
  Lessons& lessons = plan.counters.lessons;
  const std::optional<RankId> root = RootOfHang(plan);
  CountStrikes(root, roster);
  std::vector<std::string> verdicts;
  for (auto& [id, entry] : roster.entries()) {
    if (!IsInUse(entry)) continue;
    const NodeState& state = *entry.state;
    const std::string why = state.obstacle.empty() ? WhyUnfit(state.fitness) : state.obstacle;
    if (!why.empty()) {
      verdicts.push_back(Exclude(entry, why, roster, lessons));
      continue;
    }
    for (const BadGpu& gpu : state.fitness.gpus)
      summary.moves.push_back(
          fmt::format("with GPU {} of {} in place of GPU {}, which stays out of this job",
                      gpu.spare.value_or(0), Printable(state.info.host), gpu.index));
  }
  // Suspects come second, as they give way only to the nodes that are left.
  for (auto& [id, entry] : roster.entries()) {
    if (!IsInUse(entry) || entry.status.strikes < kStrikesToExclude) continue;
    const bool has_hung = root && root->node == entry.status.placement->node_rank;
    const std::string why = fmt::format("it has {} the job {} times in a row",
                                        has_hung ? "hung" : "slowed", entry.status.strikes);
    // A suspicion must not end a job that gets on.
    if (roster.CountAvailable() <= quorum.min && (!rules.requeues || has_progressed || !has_hung)) {
      summary.suspicion =
          fmt::format("{} is suspect, as {}", Printable(entry.state->info.host), why);
      continue;
    }
    if (has_hung) lessons.moved_rank = root->rank;
    verdicts.push_back(Exclude(entry, why, roster, lessons));
  }
  if (verdicts.empty()) return;
  const std::string all = JoinSome(verdicts, verdicts.size());
  summary.needs_other_nodes = roster.CountAvailable() < quorum.min;
  summary.obstacle = summary.needs_other_nodes ? all + ", and no spare is at hand" : "";
  if (!summary.needs_other_nodes)
    summary.moves.push_back(fmt::format("{}; {}", DescribeLineUp(roster, quorum), all));
}

}  // namespace rankrun
