#include "supervisor/monitors/renewal_monitor.h"

#include <algorithm>

#include "supervisor/report/memory_diagnosis.h"

namespace rankrun {

RenewalMonitor::RenewalMonitor(EventLoop& loop, AgentServer& agents, ActivityMonitor& activity,
                               Console& console, Handlers handlers)
    : agents_(agents),
      activity_(activity),
      console_(console),
      handlers_(std::move(handlers)),
      ask_(loop, [this] { AskNext(); }) {
  agents.AddListener(
      [this](const auto& process, const auto& message) { OnMessage(process, message); });
}

void RenewalMonitor::OnDue(const RenewalDue& due) {
  const MemorySnapshot& snapshot = due.snapshot;
  const bool is_of_inner_rank = snapshot.inner && snapshot.whole == 0;
  const int slot = is_of_inner_rank ? 0 : snapshot.rank;
  const int64_t owner = is_of_inner_rank ? snapshot.inner->process : 0;
  const std::vector<int64_t> own = agents_.LoadersOf(owner);
  std::vector<int64_t> workers;
  bool is_draining = false;
  for (const auto& [number, process] : agents_.processes()) {
    if (process.slot != slot || process.ended_at) continue;
    is_draining |= process.is_leaving;
    if (process.is_renewable && (owner == 0 || std::ranges::count(own, number) > 0))
      workers.push_back(number);
  }
  const auto [entry, is_first] = ranks_.try_emplace({slot, owner});
  Rank& rank = entry->second;
  rank.rounds.NoteDue(workers, is_draining,
                      snapshot.whole > 0 ? snapshot.whole : snapshot.usage.total(), due.limit,
                      Clock::now());
  const std::optional<Bytes> growth = rank.rounds.FreesTooLittle();
  const bool says_too_little = growth && !std::exchange(rank.has_said_too_little, true);
  AskNext();
  if (is_first) handlers_.event(DescribeFirstRenewal(due, !workers.empty()));
  if (says_too_little) handlers_.event(DescribeFutileRenewal(due, *growth));
}

bool RenewalMonitor::FallsShort() const {
  return !said_left_alone_.empty() || std::ranges::any_of(ranks_, [](const auto& entry) {
    return entry.second.rounds.FreesTooLittle().has_value();
  });
}

void RenewalMonitor::AskNext() {
  for (auto& [key, rank] : ranks_) {
    while (const auto question = rank.rounds.NextQuestion(Clock::now())) {
      if (!agents_.ContactOf(question->worker)) {
        rank.rounds.NoteAnswer(question->worker, false, 0);
        continue;
      }
      agents_.Ask(question->worker,
                  fmt::format("renew {} {}", question->least_growth, question->room));
      ask_.SetAfter(2s);
    }
  }
}

int RenewalMonitor::RankOf(const PythonProcess& worker) {
  const PythonProcesses& all = agents_.processes();
  const std::vector<ActivityMonitor::Rank> ranks = activity_.Ranks();
  for (auto above = all.find(worker.parent); above != all.end();
       above = all.find(above->second.parent)) {
    const auto rank = std::ranges::find(ranks, above->first, &ActivityMonitor::Rank::process);
    if (rank != ranks.end()) return rank->rank;
  }
  const auto rank = std::ranges::find(ranks, worker.slot, &ActivityMonitor::Rank::slot);
  return rank != ranks.end() ? rank->rank : 0;
}

void RenewalMonitor::OnMessage(const PythonProcess& process, const AgentMessage& message) {
  constexpr size_t kMostSaid = 8;
  const bool was_renewed = message.kind == "renewed";
  if (!was_renewed && message.kind != "not_renewed" && message.kind != "left_alone") return;
  for (auto& [key, rank] : ranks_) {
    if (key.first == process.slot)
      rank.rounds.NoteAnswer(process.number, was_renewed, message.Large("growth"));
  }
  ask_.SetAfter(0s);
  if (was_renewed) {
    const int rank = RankOf(process);
    ++renewals_[rank];
    handlers_.renewed(rank, message.Large("growth"));
  } else if (message.kind == "left_alone" && said_left_alone_.size() < kMostSaid) {
    const std::string text = DescribeLoaderLeftAlone(message.Text("dataset"), message.Text("why"));
    if (said_left_alone_.insert(text).second) console_.Say(text);
  }
}

}  // namespace rankrun
