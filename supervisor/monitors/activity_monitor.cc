#include "supervisor/monitors/activity_monitor.h"

#include <algorithm>

#include "host/net/net.h"
#include "supervisor/report/stack_format.h"

namespace rankrun {

namespace {

constexpr Duration kTimeToFollowRanks = 5s;

}  // namespace

void ActivityMonitor::BeginAttempt(const Attempt& attempt, int first_rank) {
  attempt_ = &attempt;
  first_rank_ = first_rank;
  for (int slot = 0; slot < std::ssize(attempt.ranks()); ++slot) slots_[slot] = {};
  for (auto& [local_rank, tree] : inner_) tree = {};
}

void ActivityMonitor::Add(const Samples& samples, const std::function<Bytes(int)>& teed) {
  const auto add = [&](Tree& tree, const SampledRank& sampled, Bytes bytes_teed) {
    tree.latest = sampled;
    tree.activity.NoteOutput(sampled.sample.written, bytes_teed, Clock::now());
    tree.activity.Add(sampled.sample);
  };
  for (const auto& [slot, sampled] : samples.slots) add(slots_[slot], sampled, teed(slot));
  for (const auto& [local_rank, sampled] : samples.inner) add(inner_[local_rank], sampled, 0);
}

void ActivityMonitor::OnResumed() {
  for (auto* trees : {&slots_, &inner_}) {
    for (auto& [number, tree] : *trees) tree.activity.NoteResumed(Clock::now());
  }
}

std::vector<ActivityMonitor::Rank> ActivityMonitor::Ranks() {
  std::vector<Rank> ranks;
  if (attempt_ == nullptr) return ranks;
  for (const auto& [rank, local_rank, pid, number] : agents_.inner_ranks()) {
    const PythonProcess& process = agents_.processes().at(number);
    const bool has_ended = process.ended_at || attempt_->over();
    ranks.push_back(
        {rank, local_rank, 0, true, pid, number, !has_ended, has_ended, {}, &inner_[local_rank]});
    if (process.status) ranks.back().exit_code = process.status->shell_code();
  }
  // A command that goes on long after its ranks can leak or hang by itself.
  const auto is_long_gone = [&](const Rank& rank) {
    const std::optional<Instant> ended_at = agents_.processes().at(rank.process).ended_at;
    return ended_at && Clock::now() - *ended_at > kTimeToFollowRanks && !attempt_->over();
  };
  if (!std::ranges::all_of(ranks, is_long_gone)) return ranks;
  ranks.clear();
  for (auto& [slot, tree] : slots_) {
    const RankHistory& history = attempt_->ranks().at(slot);
    const PythonProcess* main = agents_.MainOf(slot);
    ranks.push_back({first_rank_ + slot,
                     slot,
                     slot,
                     false,
                     history.pid,
                     main != nullptr ? main->number : 0,
                     history.running(),
                     history.tree_empty,
                     {},
                     &tree});
    if (history.end) ranks.back().exit_code = history.end->status.shell_code();
  }
  return ranks;
}

void ActivityMonitor::GetStacks(OnStacks then, StackCollector::Fate fate) {
  std::vector<Rank> ranks = Ranks();
  std::erase_if(ranks, [&](const Rank& rank) { return !rank.is_running || attempt_->over(); });
  std::vector<int64_t> processes;
  processes.reserve(ranks.size());
  for (const Rank& rank : ranks) processes.push_back(rank.process);
  collector_.Collect(
      processes, fate, [this, ranks, fate, then = std::move(then)](StackCollector::Stacks found) {
        std::vector<Stack> stacks;
        for (const Rank& rank : ranks) {
          const StackCollector::Stack& one = found[rank.process];
          stacks.push_back({rank,
                            {rank.rank, HostName(), one.pid != 0 ? one.pid : rank.pid, one.frames,
                             Describe(one.problem)},
                            one.problem});
        }
        AddLoaders(std::move(stacks), fate, then);
      });
}

void ActivityMonitor::AddLoaders(std::vector<Stack> stacks, StackCollector::Fate fate,
                                 OnStacks then) {
  std::vector<int64_t> loaders;
  std::map<int64_t, size_t> owners;  // where each one's rank is in `stacks`
  for (size_t at = 0; at < stacks.size(); ++at) {
    if (!WaitsForLoader(stacks[at].stack.frames)) continue;
    for (const int64_t loader : agents_.LoadersOf(stacks[at].of.process))
      owners[loaders.emplace_back(loader)] = at;
  }
  const auto finish = [owners, then = std::move(then),
                       stacks = std::move(stacks)](const StackCollector::Stacks& found) mutable {
    for (const auto& [number, one] : found) {
      if (std::optional<LoaderStack> loader = LoaderStackOf(one))
        stacks[owners.at(number)].stack.loaders.push_back(std::move(*loader));
    }
    then(stacks);
  };
  collector_.Collect(loaders, fate, finish);
}

std::optional<LoaderStack> LoaderStackOf(const StackCollector::Stack& stack) {
  if (stack.frames.empty() && (IsFrozen(stack.problem) || stack.problem == StackProblem::kNoAnswer))
    return LoaderStack{stack.pid, {}, Describe(stack.problem)};
  if (!LoaderIsAtWork(stack.frames)) return std::nullopt;
  // A forked worker still has the frames of its rank below its own.
  const auto loop = std::ranges::find(stack.frames, "_worker_loop", &Frame::function);
  return LoaderStack{stack.pid, {stack.frames.begin(), loop + 1}};
}

}  // namespace rankrun
