#include "supervisor/diagnose/memory/renewal.h"

namespace rankrun {

namespace {

// One that is in a long batch is renewed later, and must not hold up the others.
constexpr Duration kPatienceWithWorker = 2s;
constexpr Duration kFutileAfter = 3s;
// Of the limit, for all workers together.
constexpr Bytes kWorthRenewingIsOneIn = 32;
constexpr size_t kMostLoadersNamed = 8;

}  // namespace

const RankId& RankAbove(const RenewalAnswer& answer, const NodeSnapshot& node) {
  const std::span<const Rank> ranks = node.ranks();
  for (auto* above = node.Python(answer.parent); above != nullptr;
       above = node.Python(above->parent)) {
    if (const auto rank = std::ranges::find(ranks, above->number, &Rank::python);
        rank != ranks.end())
      return rank->id;
  }
  return ranks[node.counts_trees ? answer.slot : 0].id;
}

void RenewalRounds::NoteDue(const std::vector<int64_t>& workers, bool is_draining, Bytes used,
                            Bytes limit, Instant now) {
  if (now - std::exchange(due_at_, now) > 2s || is_draining || workers.empty()) futile_since_ = now;
  if (workers.empty()) return;
  // The rest is for the successor itself, and for batches that are already ordered.
  room_ = std::max<Bytes>(limit - used, 0) / 4 / std::ssize(workers);
  if (asked_ || !waiting_.empty() || now < next_round_at_) return;
  const Duration futile_for = now - futile_since_;
  if (futile_for >= kFutileAfter && unanswered_ == 0) futile_growth_ = growth_;
  // Each question costs a worker a walk of its pages.
  next_round_at_ = now + std::clamp<Duration>(futile_for / 8, 200ms, 10s);
  waiting_.assign(workers.begin(), workers.end());
  least_growth_ = std::max(limit / kWorthRenewingIsOneIn / std::ssize(workers), 4 * kMiB);
  unanswered_ = static_cast<int>(workers.size());
  growth_ = 0;
}

void RenewalRounds::NoteAnswer(int64_t worker, bool was_renewed, Bytes growth) {
  if (asked_ == worker) {
    asked_.reset();
    --unanswered_;
    growth_ += growth;
  }
  if (!was_renewed) return;
  futile_since_ = due_at_;
  futile_growth_.reset();
}

std::optional<request::RenewWorker> RenewalRounds::NextQuestion(Instant now, Step& step) {
  if (asked_ && !step.Reached(asked_at_ + kPatienceWithWorker, now)) return std::nullopt;
  asked_.reset();
  if (waiting_.empty()) return std::nullopt;
  const int64_t worker = waiting_.front();
  waiting_.pop_front();
  asked_ = worker;
  asked_at_ = now;
  return request::RenewWorker{worker, least_growth_, room_};
}

std::optional<RenewalDue> RenewalWatch::Next(const NodeSnapshot& node, Instant now, Step& step) {
  if (node.NewsOf<news::AttemptBegan>()) {
    rounds_.clear();
    futile_rows_.clear();
  }
  if (const auto* answer = node.NewsOf<RenewalAnswer>()) OnAnswer(*answer, node, step);
  const auto* due = node.attempt.is_stopping ? nullptr : node.NewsOf<RenewalDue>();
  std::optional<RenewalDue> news = due != nullptr ? OnDue(*due, node, now) : std::nullopt;
  for (auto& [row, rounds] : rounds_) {
    while (const auto question = rounds.NextQuestion(now, step)) {
      const PythonProcess* worker = node.Python(question->python);
      if (worker != nullptr && !worker->ended_at) {
        step.requests.emplace_back(*question);
      } else {
        rounds.NoteAnswer(question->python, false, 0);
      }
    }
  }
  return news;
}

std::optional<RenewalDue> RenewalWatch::OnDue(RenewalDue due, const NodeSnapshot& node,
                                              Instant now) {
  const auto rank =
      std::ranges::find(node.rows, due.row, [](const Rank& one) { return one.id.row; });
  if (rank == node.rows.end()) return std::nullopt;
  const std::vector<int64_t> own = LoadersOf(node.pythons, rank->python);
  std::vector<int64_t> workers;
  bool is_draining = false;
  for (const auto& [number, process] : node.pythons) {
    if (process.slot != rank->id.slot || process.ended_at) continue;
    is_draining |= process.is_leaving;
    if (process.is_renewable && (rank->id.is_tree() || std::ranges::count(own, number) > 0))
      workers.push_back(number);
  }
  const auto [entry, is_first] = rounds_.try_emplace(due.row);
  entry->second.NoteDue(workers, is_draining, due.use.total(), due.limit, now);
  due.has_workers = !workers.empty();
  due.frees_only = entry->second.FreesTooLittle();
  return is_first || (due.frees_only && futile_rows_.insert(due.row).second) ? std::optional(due)
                                                                             : std::nullopt;
}

void RenewalWatch::OnAnswer(const RenewalAnswer& answer, const NodeSnapshot& node, Step& step) {
  for (auto& [row, rounds] : rounds_) {
    if (row == answer.slot || row >= node.slots)
      rounds.NoteAnswer(answer.worker, answer.was_renewed, answer.growth);
  }
  if (answer.was_renewed) {
    ++renewals_[RankAbove(answer, node).rank];
  } else if (!answer.obstacle.empty() && left_alone_.size() < kMostLoadersNamed &&
             left_alone_.emplace(answer.dataset, answer.obstacle).second) {
    step.findings.emplace_back(answer);
  }
}

bool RenewalWatch::FallsShort() const {
  return !left_alone_.empty() || std::ranges::any_of(rounds_, [](const auto& entry) {
    return entry.second.FreesTooLittle().has_value();
  });
}

}  // namespace rankrun
