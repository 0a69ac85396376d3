#include "supervisor/policy/inner_ranks.h"

#include <algorithm>
#include <csignal>
#include <set>
#include <tuple>

#include "base/result.h"
#include "base/text.h"
#include "supervisor/policy/root_cause.h"

namespace rankrun {

namespace {

// A script can carry on after one of its Pythons has failed.
constexpr Duration kFailureIsStaleAfter = 60s;
// A death is heard of after its sockets have closed, and so perhaps after its victim has failed.
constexpr Duration kSameMoment = 50ms;

bool HasOwnVariables(const PythonProcess& process) {
  return process.variables != process.inherited &&
         (process.variables.rank || process.variables.local_rank);
}

bool HasGroup(const PythonProcess& process) {
  return process.group.joins > 0 && process.group.world_size > 1;
}

int RankNumberOf(const PythonProcess& process) {
  if (process.variables.rank && process.variables.rank != process.inherited.rank)
    return *process.variables.rank;
  const std::optional<int> local =
      process.spawn_index ? process.spawn_index : process.variables.local_rank;
  // A number below its local one is a mistake of the script's, which another rank has too.
  return HasGroup(process) && process.group.rank >= local.value_or(0) ? *process.group.rank
                                                                      : local.value_or(0);
}

bool IsBelow(const PythonProcess& process, int64_t ancestor, const PythonProcesses& all) {
  auto above = all.find(process.parent);
  while (above != all.end() && above->first != ancestor) above = all.find(above->second.parent);
  return above != all.end();
}

bool GivesWayTo(const PythonProcess& one, const PythonProcess& other, const PythonProcesses& all) {
  const bool is_same_rank = RankNumberOf(one) == RankNumberOf(other);
  if (one.ended_at && other.number > one.number && is_same_rank && !IsBelow(other, one.number, all))
    return true;
  // What a rank starts is its helper, unless it is a peer. What starts ranks is their launcher.
  if (IsBelow(one, other.number, all))
    return HasGroup(other) && (is_same_rank || !HasOwnVariables(one) || one.spawn_index);
  return is_same_rank && !HasGroup(one) && IsBelow(other, one.number, all);
}

Evidence FailureOf(const PythonProcess& process) {
  Evidence evidence{.traceback = process.crash, .process = process.number};
  if (!process.failure || !process.crash.empty()) return evidence;
  evidence.traceback = process.failure->traceback;
  evidence.raised_at = process.failure->at;
  evidence.exit_code = process.failure->exit_code;
  evidence.write = process.failure->write;
  evidence.dead_loader = process.failure->dead_loader;
  return evidence;
}

// When it failed, if it has.
std::optional<Instant> InnerFailedAt(const PythonProcess& process, bool has_victims) {
  if (process.status && process.status->ok()) return std::nullopt;
  const std::optional<PythonFailure>& failure = process.failure;
  const bool left_by_it =
      failure && (failure->is_uncaught ||
                  (process.ended_at && *process.ended_at - failure->at < kFailureIsStaleAfter));
  if (left_by_it) return failure->at;
  // A forked process leaves without its exit handlers even when all is well.
  const bool vanished = !process.has_finished && (!process.is_forked || has_victims);
  return process.status || !process.crash.empty() || vanished ? process.ended_at : std::nullopt;
}

// `accelerate launch` gives a single process no rank, and nor does a user's own wrapper in Python.
std::vector<InnerRank> SoleTrainer(const PythonProcesses& processes) {
  const PythonProcess* sole = nullptr;
  for (const auto& [number, process] : processes) {
    if (!process.has_steps) continue;
    if (process.parent == 0) return {};
    if (process.ended_at && !InnerFailedAt(process, false)) continue;
    if (sole != nullptr && !sole->ended_at && !process.ended_at) return {};
    if (sole == nullptr || sole->ended_at) sole = &process;
  }
  if (sole == nullptr) return {};
  return {{sole->variables.rank.value_or(0), 0, sole->pid, sole->number}};
}

std::optional<Evidence> FirstInnerFailure(const PythonProcesses& processes,
                                          const std::vector<InnerRank>& inner,
                                          Instant command_ended_at) {
  Instant last_ended_at;
  const auto order = [](const Evidence& evidence) {
    // Their launcher stops the rest once one has failed, and that must not outrank a victim.
    const bool is_silent = evidence.traceback.empty() && !evidence.exit_code;
    return std::tuple(is_silent && evidence.inner->status.value_or(ExitStatus()).signal == SIGTERM,
                      BlamesPeer(evidence), *evidence.raised_at);
  };
  const bool has_victims = std::ranges::any_of(inner, [&](const InnerRank& rank) {
    return BlamesPeer(FailureOf(processes.at(rank.process)));
  });
  std::vector<Evidence> failures;
  for (const InnerRank& rank : inner) {
    const PythonProcess& process = processes.at(rank.process);
    last_ended_at = std::max(last_ended_at, process.ended_at.value_or(command_ended_at));
    const std::optional<Instant> failed_at = InnerFailedAt(process, has_victims);
    if (!failed_at) continue;
    Evidence& evidence = failures.emplace_back(FailureOf(process));
    // What happened to it after its exception is its launcher's doing.
    const bool raised = evidence.raised_at == failed_at;
    evidence.inner = {
        rank, raised ? std::optional(ExitStatus{.code = *evidence.exit_code}) : process.status};
    evidence.raised_at = failed_at;
  }
  if (failures.empty() || command_ended_at - last_ended_at > kFailureIsStaleAfter)
    return std::nullopt;
  // One that died silently well after another had failed was most likely ended for that.
  const Instant first_at = *std::ranges::min(failures, {}, &Evidence::raised_at).raised_at;
  std::erase_if(failures, [&](const Evidence& one) {
    return one.traceback.empty() && !one.exit_code && *one.raised_at > first_at + kSameMoment;
  });
  Evidence first = std::ranges::min(failures, {}, order);
  for (const InnerRank& rank : inner) {
    const PythonProcess& process = processes.at(rank.process);
    const bool is_done =
        (process.status && process.status->ok()) || (process.has_finished && !process.failure);
    const std::optional<Instant> left_at = process.left_at ? process.left_at : process.ended_at;
    std::optional<FinishedRank>& finished = first.inner->finished_peer;
    if (is_done && left_at && rank != first.inner->rank &&
        (!finished || *left_at < finished->left_at))
      finished = {rank, *left_at};
  }
  return first;
}

Evidence OwnFailure(const PythonProcesses& processes, pid_t leader,
                    const event::RankExited& exited) {
  Evidence latest;
  for (const auto& [number, process] : processes) {
    if (process.slot != exited.rank || process.parent != 0) continue;
    const bool is_leader = process.pid == leader;
    if (!process.crash.empty()) {
      // A process can survive such a signal by handling it.
      if (exited.status.signal != SIGKILL && exited.status.signal != SIGTERM)
        latest = FailureOf(process);
    } else if (process.failure) {
      const bool is_doomed = process.failure->is_uncaught && is_leader;
      if (!is_doomed &&
          (exited.status.signal != 0 || exited.at - process.failure->at > kFailureIsStaleAfter))
        continue;
      if (process.failure->at >= latest.raised_at)
        (latest = FailureOf(process)).was_doomed = is_doomed;
    }
  }
  return latest;
}

// PyTorch writes "DataLoader worker (pid 7) is killed" or "DataLoader worker (pid(s) 7, 8) exited".
bool NamesWorker(std::string_view traceback, int64_t pid) {
  return std::ranges::any_of(Split(traceback, '\n'), [&](std::string_view line) {
    return Contains(line, "DataLoader worker (pid") &&
           (Contains(line, fmt::format(" {})", pid)) || Contains(line, fmt::format(" {},", pid)));
  });
}

bool IsCauseOf(const PythonProcess& worker, const Evidence& evidence, int slot) {
  constexpr Duration kTimeToNotice = 10s;
  if (NamesWorker(evidence.traceback, worker.loader_pid)) return true;
  // One that has not ended yet is still dumping its core.
  return worker.slot == slot && LostWorkerMidBatch(evidence.traceback) &&
         (!worker.ended_at || *worker.ended_at + kTimeToNotice > evidence.raised_at);
}

}  // namespace

bool MayBeRank(const PythonProcess& process) {
  return !process.loader_index && !process.is_loader_shell &&
         (HasOwnVariables(process) || process.spawn_index || HasGroup(process));
}

std::vector<InnerRank> FindInnerRanks(const PythonProcesses& processes) {
  std::vector<const PythonProcess*> candidates;
  for (const auto& [number, process] : processes) {
    if (MayBeRank(process) && candidates.size() < 2 * kMostInnerRanks)
      candidates.push_back(&process);
  }
  if (candidates.empty()) return SoleTrainer(processes);
  std::vector<InnerRank> ranks;
  std::set<int> taken;
  for (const PythonProcess* one : candidates) {
    const auto wins = [&](const PythonProcess* other) {
      return other != one && GivesWayTo(*one, *other, processes);
    };
    if (ranks.size() == kMostInnerRanks || std::ranges::any_of(candidates, wins)) continue;
    int local = one->spawn_index.value_or(one->variables.local_rank.value_or(RankNumberOf(*one)));
    while (!taken.insert(local).second) ++local;
    ranks.push_back({RankNumberOf(*one), local, one->pid, one->number});
  }
  if (ranks.size() == 1 && processes.at(ranks[0].process).parent == 0) return {};
  std::ranges::stable_sort(ranks, {}, &InnerRank::rank);
  return ranks;
}

Evidence EvidenceOf(const PythonProcesses& processes, const std::vector<InnerRank>& inner,
                    pid_t leader, const event::RankExited& exited) {
  Evidence evidence = OwnFailure(processes, leader, exited);
  // If the launcher of the ranks failed first, their deaths are its doing.
  const std::optional<Evidence> of_rank = FirstInnerFailure(processes, inner, exited.at);
  if (of_rank &&
      (!evidence.raised_at || evidence.raised_at >= of_rank->raised_at || BlamesPeer(evidence)))
    evidence = *of_rank;
  for (const auto& [number, process] : processes) {
    if (process.loader_index && !process.crash.empty() && IsCauseOf(process, evidence, exited.rank))
      evidence.crashed_loader = {*process.loader_index, process.pid, process.crash};
  }
  return evidence;
}

}  // namespace rankrun
